// Writes a GBNF grammar of JSON, leaving out the alternatives that could never be finished.
#pragma once

#include <optional>

#include "text/language.h"

namespace pydflash {

// A sequence in GBNF, and the rules that it cannot do without.
struct Gbnf {
    Gbnf(const char* text = "") : text(text) {}
    static Gbnf literal(const std::string& text);

    Gbnf& operator+=(const Gbnf& next);
    friend Gbnf operator+(Gbnf first, const Gbnf& second) { return std::move(first += second); }

    std::string text;
    std::vector<int> needs;
};

class GbnfWriter {
public:
    // A rule may be used before it is defined. One with no alternatives matches nothing.
    Gbnf declare();
    void define(const Gbnf& rule, std::vector<Gbnf> alternatives);
    Gbnf rule(std::vector<Gbnf> alternatives);

    Gbnf repeat(const Gbnf& item, int min, int max);

    // The texts of an automaton, with each character spelled as it must be in a JSON string.
    Gbnf automaton(const Dfa& dfa);

    // Nothing if no text matches `root`. The grammar also has the rules `space`, `char`, `integer` and
    // `number`.
    std::optional<std::string> text(const Gbnf& root) const;

private:
    Gbnf characters(const CharSet& chars);

    std::vector<std::vector<Gbnf>> rules_;
    std::map<CharSet, Gbnf> characters_;
    size_t bytes_ = 0;
};

}  // namespace pydflash
