// What a JSON schema can ask of a number or a string, as regular languages.
#pragma once

#include <optional>

#include "text/language.h"

namespace pydflash {

// A number's digits, with no exponent. Neither part has a needless zero, but `whole` is never empty.
struct Decimal {
    explicit Decimal(std::string_view text);
    static Decimal of(double value);  // the shortest that reads back as `value`
    std::u32string text() const;
    bool is_zero() const { return whole == U"0" && fraction.empty(); }

    bool negative = false;
    std::u32string whole, fraction;
};

// The numbers with at most so many digits before and after the point, no exponent, and no -0.
Language decimals(Languages& languages, int whole_digits, int fraction_digits);

// These two say nothing of texts that are not such numbers.
Language numbers_above(Languages& languages, const Decimal& bound, bool or_equal);
Language multiples_of(Languages& languages, const Decimal& step);

// Nothing for a name that JSON Schema does not define, which is only a note to the reader.
std::optional<Language> string_format(Languages& languages, const std::string& name);

}  // namespace pydflash
