#include "sampling/reasoning.h"

#include <algorithm>
#include <bit>

namespace pydflash {

Reasoning::Reasoning(const Markup& markup)
    : markup_(markup), state_(markup.reasoning_start.empty() ? kAfter : kBefore) {
    longest_tag_ = markup.reasoning_start.size();
    for (const std::string& end : markup.reasoning_ends) longest_tag_ = std::max(longest_tag_, end.size());
    for (char byte : markup.lead_in) read(byte);
    if (state_ == kGap) state_ = kAfter;
}

bool Reasoning::read(char byte) {
    if (state_ == kGap && byte != ' ' && byte != '\n') state_ = kAfter;
    if (state_ == kGap || state_ == kAfter) return state_ == kGap;

    const int leading_ones = std::countl_one(static_cast<uint8_t>(byte));
    missing_bytes_ = std::max(0, leading_ones == 1 ? missing_bytes_ - 1 : leading_ones - 1);
    recent_ += byte;
    if (recent_.size() > longest_tag_) recent_.erase(0, 1);
    const auto just_read = [&](const std::string& tag) { return recent_.ends_with(tag); };
    if (state_ == kBefore && just_read(markup_.reasoning_start))
        state_ = kInside;
    else if (state_ == kInside && std::ranges::any_of(markup_.reasoning_ends, just_read))
        state_ = kGap;
    return state_ != kBefore;
}

std::optional<int32_t> Reasoning::forced_token() {
    if (state_ != kInside || markup_.reasoning_budget < 0) return {};
    const bool spent = tokens_++ >= markup_.reasoning_budget && (forced_ || !missing_bytes_);
    if (!spent || forced_ == markup_.reasoning_closing.size()) return {};
    return markup_.reasoning_closing[forced_++];
}

}  // namespace pydflash
