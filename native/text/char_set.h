// Sets of Unicode code points, and UTF-8.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

namespace pydflash {

constexpr char32_t kLastChar = 0x10FFFF;

class CharSet {
public:
    using Range = std::pair<char32_t, char32_t>;  // both ends belong to it

    CharSet() = default;
    CharSet(char32_t low, char32_t high) : CharSet(std::vector<Range>{{low, high}}) {}
    explicit CharSet(std::vector<Range> ranges);  // in any order; they may overlap

    // Every character that UTF-8 can hold: all code points but the surrogates.
    static CharSet any() { return CharSet({{0, 0xD7FF}, {0xE000, kLastChar}}); }

    const std::vector<Range>& ranges() const { return ranges_; }  // sorted, with gaps between them
    bool contains(char32_t c) const {
        const auto range = std::ranges::lower_bound(ranges_, c, {}, &Range::second);
        return range != ranges_.end() && range->first <= c;
    }

    CharSet operator~() const;
    CharSet operator|(const CharSet& other) const;
    CharSet operator&(const CharSet& other) const { return ~(~*this | ~other); }
    auto operator<=>(const CharSet&) const = default;

private:
    std::vector<Range> ranges_;
};

// The rest is defined in llama/unicode.cpp, on the tokenizer's tables.

// The classes of \p{...}.
const std::map<std::u32string_view, CharSet>& unicode_categories();

// A byte that is not UTF-8 becomes U+FFFD.
std::u32string decode_utf8(const std::string& text);
std::string encode_utf8(std::u32string_view text);

}  // namespace pydflash
