// A program's HostLaunches on a GPU. A kernel copies an op's rows to pinned memory, the stream calls the op's
// function, and a second kernel fetches the results. A CUDA graph can capture all three.
#pragma once

#include <exception>

#include "kernels/cuda/pass/launches.cuh"
#include "kernels/executor.h"

namespace pydflash::cuda {

class HostOps {
public:
    HostOps(const Queue& queue, const Program& program);
    ~HostOps();

    // `index` counts the program's HostLaunches.
    void launch(const Target& target, int index) const;

    // Waits for the ops of a pass, and throws what one has thrown. They may read the model's mapped file,
    // which is watched only until the step ends.
    void finish();

private:
    // An op, with its inputs and its result in pinned memory.
    struct Staged {
        HostOps* owner;
        const HostLaunch* op;
        std::vector<View> inputs;
        View out;
    };

    static void CUDART_CB compute(void* staged);

    const Queue& queue_;
    std::vector<Staged> ops_;

    // One op runs at a time, so all share this pinned memory.
    Memory row_count_, rows_, values_;

    std::exception_ptr error_;
};

}  // namespace pydflash::cuda
