// A head's state on its device: its weights, its kernels and their scratch.
#pragma once

#include <deque>

#include "core/forks.h"
#include "kernels/kernels.h"
#include "pydflash/placement.h"

namespace pydflash {

// A bump allocator for scratch. Nothing is ever moved, so captured graphs stay valid.
class Arena {
public:
    void* take(Executor& executor, size_t bytes);
    void reset() { chunk_ = used_ = 0; }
    size_t bytes() const;

private:
    std::vector<std::pair<Memory, size_t>> chunks_;
    size_t chunk_ = 0, used_ = 0;
};

class Runtime {
public:
    explicit Runtime(const Placement& placement);

    // These add weights, whose Matrix keeps its address, and is updated whenever they move.
    const Matrix* add_matrix(std::string_view name, const Array& array, std::optional<ggml_type> type = {});
    const Matrix* add_vector(std::string_view name, const Array& array, int64_t size);  // as float32
    const Matrix* add_bytes(Matrix host, Memory memory);  // for kernels alone, never for ggml

    // Ends construction. Calls have rows of up to `cols`, lists of up to `k`, and `bytes` of temporaries.
    void reserve(int cols, int k, size_t bytes);

    Array to_host(std::string_view name, const Array& array);

    // A head passes these on to its users; its header says what they do.
    size_t weight_bytes() const;
    size_t scratch_bytes() const;
    size_t cached_graphs() const;
    uint64_t generation() const;
    bool parked() const;
    void invalidate();
    void park();
    void unpark();

    const Device& device;
    const int started_at = fork_depth();
    const bool fused;
    const int n_threads;
    const std::optional<Shard> shard;
    size_t screen_bytes = 0;
    int screened_tokens = 0;

private:
    friend class Call;

    struct Weight {
        Matrix matrix;
        bool for_ggml = false;
        std::shared_ptr<const void> memory;  // on the device, or on the host while parked
        bool borrowed = false;

        size_t bytes() const { return matrix.rows * matrix.stride; }
    };

    // The kernels and whatever points into the weights. It is replaced whole whenever they move.
    struct Workspace {
        std::unique_ptr<Executor> executor;
        std::unique_ptr<Executor> copier;  // brings arrays from the GPU to kernels that work on the host
        Arena arena;

        Executor& gpu() const { return copier ? *copier : *executor; }
    };

    // Where the kernels' arrays lie. The ggml path's are on the host, whatever its device.
    int kernel_gpu() const { return fused ? device.cuda : Array::kHost; }
    Workspace start() const;
    void reserve(Workspace& workspace) const;
    Weight uploaded(Weight on_host, Executor& executor) const;
    Weight downloaded(Weight on_device) const;
    const Matrix* add(Weight on_host);

    mutable ForkSafeMutex mutex_;
    std::deque<Weight> weights_;
    std::optional<Workspace> workspace_;  // none while parked
    uint64_t generation_ = 0;
    int max_cols_ = 0, max_k_ = 0;
    size_t temporary_bytes_ = 0;
};

}  // namespace pydflash
