// Cuts text at the matches of a pre-tokenizer's regular expression, in linear time and without recursion.
#pragma once

#include <span>

#include "text/regex.h"

namespace pydflash {

class RegexSplitter {
public:
    explicit RegexSplitter(const Regex& regex);

    // Cuts each piece of `text` into its matches and what lies between them, as std::regex_iterator finds
    // them. Pieces are given by their lengths.
    std::vector<size_t> split(std::u32string_view text, std::span<const size_t> pieces) const;

private:
    struct Instruction {
        Regex::Kind kind;  // kChoice tries `next` and then `other`; a lookahead's body begins at `other`
        int next = 0, other = 0;
        int memo = 0;  // a choice's number
        CharSet chars;
    };
    class Search;

    int compile(const Regex& regex, int next);
    int add(Instruction instruction);

    std::vector<Instruction> program_;  // the first stands for a match
    int start_ = 0, choices_ = 0;
};

}  // namespace pydflash
