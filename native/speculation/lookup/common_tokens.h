// The tokens that the target writes most often when it is not copying, such as " the". They are worth a guess
// after any context, even a new one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace pydflash {

class CommonTokens {
public:
    static constexpr size_t kTokens = 8;

    // The most frequent first.
    std::span<const int32_t> best() const { return best_; }

    void count(int32_t token) {
        const int64_t count = ++counts_[token];
        std::erase(best_, token);
        const auto rarer = std::ranges::find_if(best_, [&](int32_t own) { return counts_[own] <= count; });
        best_.insert(rarer, token);
        if (best_.size() > kTokens) best_.pop_back();
    }

private:
    std::unordered_map<int32_t, int64_t> counts_;
    std::vector<int32_t> best_;
};

}  // namespace pydflash
