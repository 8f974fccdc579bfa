// ggml graphs that are described once and run often, and the buffers of their weights.
#pragma once

#include <ggml-cpp.h>

#include <algorithm>
#include <list>

#include "pydflash/placement.h"

namespace pydflash {

ggml_backend_ptr start_backend(const Device& device, int n_threads);

// A context that holds descriptions of tensors, and no data.
ggml_context_ptr tensor_context(size_t tensors, size_t extra_bytes = 0);

// Allocates every tensor of a context. `what` names them if that fails.
ggml_backend_buffer_ptr allocate_tensors(ggml_context* context, ggml_backend_dev_t device,
                                         std::string_view what);

class Graph {
public:
    Graph(ggml_backend_t backend, size_t max_nodes);

    operator ggml_context*() const { return context_.get(); }

    ggml_tensor* input(ggml_type type, int64_t cols, int64_t rows = 1);
    ggml_tensor* output(ggml_tensor* tensor);
    void add(ggml_tensor* tensor);  // for a side effect, which happens before whatever is added later

    // Ends the description. Throws if the device lacks one of the ops.
    void allocate();
    size_t bytes() const;

    // `from` is read before `set` returns. The other two do not wait.
    void set(ggml_tensor* input, const void* from) const;
    void run() const;
    void get(const ggml_tensor* output, void* to) const;
    void wait() const;

private:
    ggml_backend_t backend_;
    ggml_context_ptr context_;
    ggml_cgraph* graph_;
    ggml_gallocr_ptr allocator_;
};

// The most recently used graphs of one kind. `Entry` derives from Graph.
template <class Entry, size_t kCapacity>
class GraphCache {
public:
    using Key = std::vector<int64_t>;

    template <class... Args>
    Entry& get(const Key& key, const Args&... args) {
        const auto found = std::ranges::find(entries_, key, &std::pair<Key, Entry>::first);
        if (found != entries_.end()) {
            entries_.splice(entries_.begin(), entries_, found);
        } else {
            if (entries_.size() == kCapacity) entries_.pop_back();
            entries_.emplace_front(key, Entry(args...));
        }
        return entries_.front().second;
    }

    size_t size() const { return entries_.size(); }

    size_t bytes() const {
        size_t total = 0;
        for (const auto& [key, entry] : entries_) total += entry.bytes();
        return total;
    }

private:
    std::list<std::pair<Key, Entry>> entries_;
};

}  // namespace pydflash
