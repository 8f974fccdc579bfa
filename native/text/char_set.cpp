#include "text/char_set.h"

namespace pydflash {

CharSet::CharSet(std::vector<Range> ranges) {
    std::ranges::sort(ranges);
    for (const auto& [low, high] : ranges) {
        if (low > high) continue;
        if (!ranges_.empty() && low <= ranges_.back().second + 1) {
            ranges_.back().second = std::max(ranges_.back().second, high);
        } else {
            ranges_.emplace_back(low, high);
        }
    }
}

CharSet CharSet::operator~() const {
    CharSet gaps;
    char32_t next = 0;
    for (const auto& [low, high] : ranges_) {
        if (low > next) gaps.ranges_.emplace_back(next, low - 1);
        next = high + 1;
    }
    if (next <= kLastChar) gaps.ranges_.emplace_back(next, kLastChar);
    return gaps;
}

CharSet CharSet::operator|(const CharSet& other) const {
    std::vector<Range> ranges = ranges_;
    ranges.insert(ranges.end(), other.ranges_.begin(), other.ranges_.end());
    return CharSet(std::move(ranges));
}

}  // namespace pydflash
