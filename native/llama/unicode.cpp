// The functions of text/char_set.h that rest on llama.cpp's Unicode tables.
#include <unicode.h>

#include "text/char_set.h"

namespace pydflash {

std::u32string decode_utf8(const std::string& text) {
    const std::vector<uint32_t> chars = unicode_cpts_from_utf8(text);
    return {chars.begin(), chars.end()};
}

std::string encode_utf8(std::u32string_view text) {
    std::string bytes;
    for (char32_t c : text) bytes += unicode_cpt_to_utf8(c);
    return bytes;
}

const std::map<std::u32string_view, CharSet>& unicode_categories() {
    static const auto categories = [] {
        using Flags = unicode_cpt_flags;
        const std::pair<std::u32string_view, int> masks[] = {
            {U"L", Flags::LETTER},      {U"Lu", Flags::LETTER | Flags::UPPERCASE},
            {U"N", Flags::NUMBER},      {U"Ll", Flags::LETTER | Flags::LOWERCASE},
            {U"M", Flags::ACCENT_MARK}, {U"P", Flags::PUNCTUATION},
            {U"S", Flags::SYMBOL},      {U"Z", Flags::SEPARATOR}};
        std::map<std::u32string_view, CharSet> sets;
        for (const auto& [name, mask] : masks) {
            std::vector<CharSet::Range> ranges;
            for (char32_t c = 0; c <= kLastChar; c++) {
                if ((unicode_cpt_flags_from_cpt(c).as_uint() & mask) != mask) continue;
                if (ranges.empty() || ranges.back().second + 1 < c) ranges.emplace_back(c, c);
                ranges.back().second = c;
            }
            sets[name] = CharSet(ranges);
        }
        return sets;
    }();
    return categories;
}

}  // namespace pydflash
