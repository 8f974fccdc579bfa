// The syntax of regular expressions, as ECMAScript has it. Schemas' patterns and pre-tokenizers use it.
#pragma once

#include <climits>

#include "text/char_set.h"

namespace pydflash {

struct Regex {
    enum Kind { kChars, kSequence, kChoice, kRepeat, kStart, kEnd, kLookahead, kNegativeLookahead };
    static constexpr int kUnbounded = INT_MAX;

    Kind kind = kSequence;
    std::vector<Regex> parts;
    CharSet chars;
    int min = 0, max = 0;  // of a repetition
    bool lazy = false;
};

// What \s matches: ECMAScript's white space, or as in std::regex, ASCII's alone.
enum class Spaces { kUnicode, kAscii };

// Throws for bad syntax, and names what it lacks: backreferences, lookbehind, word boundaries and flags.
Regex parse_regex(std::u32string_view pattern, Spaces spaces = Spaces::kUnicode);

}  // namespace pydflash
