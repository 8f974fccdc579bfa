// The matmuls of a GPU's program whose weights lie in host memory, but for experts'. Few rows go to the CPU,
// and for many the weights stream through the GPU. Both ways give the same bits.
#pragma once

#include "kernels/cpu/executor.h"

namespace pydflash {

class HostMatmuls {
public:
    // Whether both ways can multiply a matrix.
    static bool takes(const Matrix& matrix);

    static WeightStream::Sizes stream_sizes(std::span<const Matrix> matrices, int max_rows);

    // Throws Unsupported if the two ways turn out to differ.
    HostMatmuls(Executor& executor, const Program& program, int n_threads);

    // The places of these matmuls among the program's launches.
    const std::vector<int>& launches() const { return places_; }

    // Runs the i-th of them, after the work that the executor has been given.
    void run(int index, int rows);

private:
    const MatmulLaunch& launch(int index) const;
    void run_on_cpu(int index, int rows);
    void stream(const Segment& segment);
    void compare_both_ways();

    Executor& executor_;
    const Program& program_;
    const int n_threads_;
    std::vector<int> places_;
    WeightStream::Sizes sizes_;
    std::unique_ptr<WeightStream> stream_;

    // The same matmuls for the CPU, which read `rounded_` and write `outputs_`.
    Program on_cpu_;
    std::unique_ptr<Executable> cpu_;
    std::vector<float> inputs_, outputs_;
    std::vector<ByteRun> rounded_;
};

}  // namespace pydflash
