// A GBNF grammar, compiled to rules over the bytes of UTF-8.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "text/char_set.h"

namespace pydflash {

constexpr size_t kMaxGrammarBytes = 2 << 20;

struct Grammar {
    struct Symbol {
        enum Kind : uint8_t { kEnd, kRule, kByte, kToken, kAccept } kind = kEnd;
        uint8_t low = 0, high = 0;  // of a byte
        int index = 0;              // into `rules` or `token_sets`
    };
    struct Rule {
        int first = -1, count = 0;  // its part of `starts`
        bool nullable = false;      // whether it matches the empty text
        int rank = 0;               // no lower than that of a rule which can begin with this one
    };
    struct TokenSet {
        CharSet ids;
        bool negated = false;
    };
    using Tokenize = std::function<std::vector<int32_t>(const std::string&)>;

    // Throws if the text is not GBNF, passes a limit, or has left recursion. `tokenize` reads a <token>.
    Grammar(const std::string& gbnf, const Tokenize& tokenize);

    // Where each of a rule's alternatives begins in `symbols`.
    std::span<const int> alternatives(int rule) const {
        return std::span(starts).subspan(rules[rule].first, rules[rule].count);
    }

    std::vector<Symbol> symbols;  // all alternatives, each closed by kEnd. The first is: root, kAccept
    std::vector<int> starts;
    std::vector<Rule> rules;
    std::vector<TokenSet> token_sets;
    CharSet named_tokens;  // those in any token set; as in llama.cpp, they match no characters
};

}  // namespace pydflash
