// One call of a head. It holds the head's lock, and stages arrays between the host and the GPU where needed.
#pragma once

#include "runtime/runtime.h"

namespace pydflash {

// Views for kernels. Each gives an empty view of an Array that was not given.
Rows rows_of(const Array& array);  // [rows, cols] or [groups, rows, cols]
Ints ints_of(const Array& array);  // contiguous, or of one axis

class Call {
public:
    Call(Runtime& runtime, const Stream& stream);
    Call(const Call&) = delete;
    ~Call();

    Executor* operator->() const { return workspace_->executor.get(); }

    // The array where the kernels can use it. What they write is copied back by finish_batch().
    Array in(std::string_view name, const Array& array) { return stage(name, array, true, false); }
    Array out(std::string_view name, const Array& array) { return stage(name, array, false, true); }
    Array in_out(std::string_view name, const Array& array) { return stage(name, array, true, true); }

    Array temporary(ggml_type type, std::vector<int64_t> shape);
    Array out_or_temporary(std::string_view name, const Array& array, ggml_type type,
                           std::vector<int64_t> shape);

    // The values of contiguous integers, or nothing if they lie on a GPU and the caller will not wait.
    std::optional<std::vector<int64_t>> peek(std::string_view name, const Array& integers);
    void check_range(std::string_view name, const Array& integers, int64_t low, int64_t high);

    // Calls `work(first, count)` for batches of up to `size` of `total` sequences, which share their
    // temporaries.
    template <class Work>
    void in_batches(int64_t total, int size, Work work) {
        for (int64_t first = 0; first < total; first += size) {
            work(first, static_cast<int>(std::min<int64_t>(size, total - first)));
            finish_batch();
        }
    }

private:
    Array stage(std::string_view name, const Array& array, bool read, bool written);
    void check_device(std::string_view name, const Array& array) const;
    void copy(const Array& to, const Array& from);
    void finish_batch();

    const std::lock_guard<ForkSafeMutex> lock_;
    Runtime& runtime_;
    Runtime::Workspace* workspace_;
    const Stream stream_;
    bool staged_ = false;
    std::vector<std::pair<Array, Array>> results_;
};

}  // namespace pydflash
