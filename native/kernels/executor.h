// The device layer: one device's memory, its stream, and the kernels of programs and of heads.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "kernels/batch.h"
#include "kernels/scoring.h"
#include "kernels/snapshots.h"
#include "kernels/weight_stream.h"

namespace pydflash {

using Memory = std::shared_ptr<void>;

// A program that is ready to run.
class Executable {
public:
    virtual ~Executable() = default;

    // Runs the launches begin..end. The parts of a pass come in order.
    virtual void run(const Batch& batch, int begin, int end) = 0;

    // Advances the recurrent states along the batch's walks, over rows of the last run.
    virtual void replay(const Batch& batch) = 0;
};

struct RowCopy {
    int to, from;
};

// The arguments of the heads' kernels are in kernels.h.
struct Activation;
struct Gather;
struct Lattice;
struct Take;
struct TopK;

// Work runs in the order of the calls, and only those that say so wait. One thread may use it at a time.
class Executor {
public:
    virtual ~Executor() = default;

    virtual const char* name() const = 0;
    virtual bool on_host() const = 0;

    // ---- Memory and the stream

    virtual Memory allocate(size_t bytes) = 0;         // filled with zeros
    virtual Memory allocate_pinned(size_t bytes) = 0;  // in host memory, which its kernels can read too
    virtual bool reads_host_memory(const void* data) const = 0;  // whether that is such memory
    virtual void upload(void* to, const void* from, size_t bytes) = 0;
    virtual void download(void* to, const void* from, size_t bytes) = 0;  // complete once wait() returns
    virtual void copy_rows(float* to, const float* from, int width, std::span<const RowCopy> copies) = 0;
    virtual void wait() = 0;
    virtual void* stream() const = 0;  // its own cudaStream_t, or null

    // Until end(), transfers and the heads' kernels go to a caller's `stream`, or to our own if that is null.
    // They start after `event`, if there is one. capturing() tells whether a CUDA graph records them.
    virtual void begin(void* stream, void* event) = 0;
    virtual void end() noexcept = 0;
    virtual bool capturing() const = 0;

    // Sets aside what a GPU needs to take `at_once` snapshots of the usual size without holding up its
    // passes.
    virtual std::unique_ptr<Snapshots> snapshots(size_t usual_bytes, int at_once) = 0;

    // Calls `work`, which gives the device things to do. The result waits for those and gives their seconds.
    // It is null on the host, where they are done when `work` returns.
    virtual std::function<double()> timed(const std::function<void()>& work) = 0;

    // Waits, and gives the values in host memory that lasts until the next fetch().
    virtual const float* fetch(const float* values, size_t count) = 0;

    // ---- Programs: what their kernels take, and how they want it

    virtual bool reads_weights(ggml_type type) const = 0;
    virtual bool keeps_cache(ggml_type type) const = 0;
    virtual int activation_format(const Matrix& matrix, int experts) const = 0;
    virtual size_t activation_bytes(int format, int cols, int vectors) const = 0;
    virtual int split_k(const MatmulLaunch& matmul) const = 0;
    virtual int queries_per_task() const = 0;
    virtual int queries_per_prompt_task() const = 0;  // 0 if prompts are split into partitions too
    virtual int prompt_rows() const = 0;              // in a pass that is wide enough for full speed

    virtual std::unique_ptr<Executable> load(const Program& program, size_t max_batch_bytes) = 0;

    virtual std::unique_ptr<WeightStream> weight_stream(const WeightStream::Sizes& sizes) = 0;

    // Waits, and gives the best k of each row, best first. Empty where the logits are on the host anyway.
    virtual std::span<const Key> best(const float* logits, int rows, int vocab, int k) = 0;

    // ---- The heads' kernels, which run between begin() and end()

    // Sets aside all the scratch that rows of up to `cols`, lists of up to `k` and a screen of `screened`
    // tokens can need.
    virtual void reserve(int /*cols*/, int /*k*/, int /*screened*/) {}
    virtual size_t scratch_bytes() const { return 0; }
    virtual size_t cached_graphs() const { return 0; }

    virtual void top_k(const TopK& args) = 0;
    virtual void lattice(const Lattice& args) = 0;
    virtual void gather(const Gather& args) = 0;
    virtual void take(const Take& args) = 0;
    virtual void activate(const Activation& args) = 0;
    virtual void project(const Matrix& matrix, const Rows& x, float* out) = 0;  // out: [x.count, matrix.rows]
};

}  // namespace pydflash
