#include "llama/chat/special_text.h"

#include <random>

#include "text/schema.h"

namespace pydflash {
namespace {

constexpr size_t kMarkDigits = 30, kIndexDigits = 7;

}  // namespace

SpecialText::SpecialText(const std::vector<std::string>& tokens) {
    for (const std::string& token : tokens) {
        if (token.empty()) continue;
        for (size_t length = 1; length < token.size(); length++)
            prefixes_.try_emplace(token.substr(0, length));
        prefixes_[token] = true;
        first_bytes_.set(static_cast<uint8_t>(token[0]));
        longest_ = std::max(longest_, token.size());
    }
}

size_t SpecialText::token_at_start(std::string_view text) const {
    if (text.empty() || !first_bytes_[static_cast<uint8_t>(text[0])]) return 0;
    size_t found = 0;
    for (size_t length = 1; length <= text.size(); length++) {
        const auto prefix = prefixes_.find(text.substr(0, length));
        if (prefix == prefixes_.end()) break;
        if (prefix->second) found = length;
    }
    return found;
}

size_t SpecialText::unfinished_token_at_end(std::string_view text) const {
    size_t length = std::min(longest_, text.size());
    while (length && !prefixes_.contains(text.substr(text.size() - length))) length--;
    return length;
}

Placeholders::Placeholders(std::shared_ptr<const SpecialText> special) : special_(std::move(special)) {
    std::random_device random;
    while (mark_.size() < kMarkDigits) mark_ += std::to_string(random());
    mark_.resize(kMarkDigits);
}

std::string Placeholders::hide(std::string_view text) {
    std::string hidden;
    while (!text.empty()) {
        const size_t length = special_->token_at_start(text);
        if (length)
            hidden += placeholder(text.substr(0, length));
        else
            hidden += text[0];
        text.remove_prefix(std::max<size_t>(length, 1));
    }
    return hidden;
}

std::string Placeholders::hide_unfinished_token(std::string text) {
    const size_t end = text.find_last_not_of(" \t\n\v\f\r") + 1;  // The template may trim the rest.
    if (const size_t length = special_->unfinished_token_at_end(std::string_view(text).substr(0, end)))
        text.replace(end - length, length, placeholder(text.substr(end - length, length)));
    return text;
}

std::string Placeholders::restore(std::string_view text, bool in_quotes) const {
    std::vector<size_t> offsets;
    return restore(text, in_quotes, offsets);
}

std::vector<PromptSegment> Placeholders::segments(std::string_view text) const {
    std::vector<size_t> offsets;
    const std::string restored = restore(text, false, offsets);
    std::vector<PromptSegment> segments;
    size_t done = 0;
    for (size_t offset : offsets) {
        const size_t length = special_->token_at_start(std::string_view(restored).substr(offset));
        if (offset < done || !length) continue;
        if (offset > done) segments.push_back({restored.substr(done, offset - done), true});
        segments.push_back({restored.substr(offset, length), false});
        done = offset + length;
    }
    if (done < restored.size()) segments.push_back({restored.substr(done), true});
    return segments;
}

std::string Placeholders::placeholder(std::string_view text) {
    const auto [known, is_new] = by_text_.try_emplace(std::string(text));
    if (is_new) {
        const std::string index = std::to_string(by_text_.size());
        known->second = mark_ + std::string(kIndexDigits - index.size(), '0') + index;
        by_placeholder_[known->second] = text;
    }
    return known->second;
}

std::string Placeholders::restore(std::string_view text, bool in_quotes, std::vector<size_t>& offsets) const {
    std::string restored;
    for (size_t at; !by_text_.empty() && (at = text.find(mark_)) != text.npos;) {
        const std::string_view found = text.substr(at, kMarkDigits + kIndexDigits);
        const auto original = by_placeholder_.find(found);
        restored += text.substr(0, at);
        offsets.push_back(restored.size());
        if (original == by_placeholder_.end()) {  // The template has cut it.
            restored += found;
        } else if (in_quotes) {
            const std::string quoted = json_string(original->second);
            restored += quoted.substr(1, quoted.size() - 2);
        } else {
            restored += original->second;
        }
        text.remove_prefix(at + found.size());
    }
    return restored += text;
}

}  // namespace pydflash
