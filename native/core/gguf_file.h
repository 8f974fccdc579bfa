// A GGUF file mapped into memory. Whatever is wrong with it is a ModelError.
#pragma once

#include <ggml-cpp.h>

#include <optional>
#include <set>

#include "pydflash/array.h"

namespace pydflash {

class GgufFile {
public:
    explicit GgufFile(const std::string& path);

    bool has(const std::string& key) const;
    int integer(const std::string& key, int low, int high, std::optional<int> fallback = {}) const;
    float positive(const std::string& key, std::optional<float> fallback = {}) const;
    double number(const std::string& key, std::optional<double> fallback = {}) const;  // booleans too
    std::vector<double> numbers(const std::string& key) const;
    std::string text(const std::string& key, std::optional<std::string> fallback = {}) const;

    bool has_tensor(const std::string& name) const;
    std::vector<std::string> tensor_names() const;

    // The Array keeps the mapping alive. `shape` may hold kAny.
    Array tensor(const std::string& name, const std::vector<int64_t>& shape);
    Array optional_tensor(const std::string& name, const std::vector<int64_t>& shape);

    // Refuses the file if it has a tensor that nobody asked for.
    void refuse_rest() const;

private:
    int64_t find(const std::string& key) const;

    gguf_context_ptr header_;
    std::shared_ptr<const void> mapping_;
    size_t size_ = 0;
    std::set<std::string> taken_;
};

// A target's lm_head.
struct TargetHead {
    Array weights;
    float scale;  // logits are this times the products
};

// A target's lm_head as its file holds it, or as one of its later parts does.
TargetHead map_lm_head(const std::string& path);

}  // namespace pydflash
