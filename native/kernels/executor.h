// One device's kernels for programs. Work runs in the order of the calls, and only those that say so wait.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "kernels/batch.h"
#include "kernels/scoring.h"
#include "kernels/snapshots.h"

namespace pydflash {

using Memory = std::shared_ptr<void>;

// A program that is ready to run.
class Executable {
public:
    virtual ~Executable() = default;

    virtual void run(const Batch& batch) = 0;

    // Runs a batch of prompts alone from the launch `next` on, and says whether it has ended. The host asks
    // `pause` between launches. A GPU does not stop.
    virtual bool resume(const Batch& batch, int& /*next*/, const std::function<bool()>& /*pause*/) {
        run(batch);
        return true;
    }

    // Advances the recurrent states along the batch's walks, over rows of the last run.
    virtual void replay(const Batch& batch) = 0;
};

struct RowCopy {
    int to, from;
};

class Executor {
public:
    virtual ~Executor() = default;

    virtual const char* name() const = 0;

    // What the kernels take, and how they want it.
    virtual bool on_host() const = 0;
    virtual bool reads_weights(ggml_type type) const = 0;
    virtual bool keeps_cache(ggml_type type) const = 0;
    virtual int activation_format(const Matrix& matrix, int experts) const = 0;
    virtual size_t activation_bytes(int format, int cols, int vectors) const = 0;
    virtual int split_k(const MatmulLaunch& matmul) const = 0;
    virtual int queries_per_task() const = 0;
    virtual int queries_per_prompt_task() const = 0;  // 0 if prompts are split into partitions too
    virtual int prompt_rows() const = 0;              // in a pass that is wide enough for full speed

    virtual std::unique_ptr<Executable> load(const Program& program, size_t max_batch_bytes) = 0;

    virtual Memory allocate(size_t bytes) = 0;  // filled with zeros
    virtual void upload(void* to, const void* from, size_t bytes) = 0;
    virtual void copy_rows(float* to, const float* from, int width, std::span<const RowCopy> copies) = 0;
    virtual void wait() = 0;
    virtual void* stream() const = 0;  // a cudaStream_t, or null

    // Sets aside what a GPU needs to take `at_once` snapshots of the usual size without holding up its
    // passes.
    virtual std::unique_ptr<Snapshots> snapshots(size_t usual_bytes, int at_once) = 0;

    // Calls `work`, which gives the device things to do. The result waits for those and gives their seconds.
    // It is null on the host, where they are done when `work` returns.
    virtual std::function<double()> timed(const std::function<void()>& work) = 0;

    // Both wait, and give host memory that lasts until their next call.
    virtual const float* fetch(const float* values, size_t count) = 0;

    // The best k of each row, best first. Empty where the logits are on the host anyway.
    virtual std::span<const Key> best(const float* logits, int rows, int vocab, int k) = 0;
};

}  // namespace pydflash
