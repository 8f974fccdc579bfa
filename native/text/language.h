// Regular languages with intersection and complement, made into automata by Brzozowski's derivatives.
#pragma once

#include <cstdint>
#include <map>
#include <unordered_map>

#include "text/regex.h"

namespace pydflash {

// Ends a job that has grown too long, after the same work on every machine.
class WorkLimit {
public:
    explicit WorkLimit(int64_t work) : left_(work) {}
    void spend(size_t work);

private:
    int64_t left_;
};

// State 0 is the start, and every state leads to an accepting one. The empty language has no states.
struct DfaState {
    bool accepting = false;
    std::map<int, CharSet> edges;  // by the state that they go to
};
using Dfa = std::vector<DfaState>;

// A language is a number that stands for an expression. Equal expressions get the same number.
using Language = int;

class Languages {
public:
    static constexpr Language kNothing = 0, kEmptyText = 1, kAnyText = 2;

    explicit Languages(WorkLimit& limit);

    Language one_of(const CharSet& chars);
    Language literal(std::u32string_view text);
    Language then(Language first, Language second);
    Language repeat(Language item, int min, int max = Regex::kUnbounded);
    Language either(std::vector<Language> parts) { return combine(kEither, std::move(parts)); }
    Language both(std::vector<Language> parts) { return combine(kBoth, std::move(parts)); }
    Language other_than(Language language);

    // The texts whose digits, read as one number after those of `remainder`, are a multiple of `modulus`.
    Language multiples(int modulus, int remainder = 0);

    // The texts that a pattern is found in. Only its own ^ and $ anchor it.
    Language matching(std::u32string_view pattern);

    bool holds(Language language, std::u32string_view text);
    Dfa dfa(Language language);

private:
    enum Kind { kNoText, kEmpty, kChars, kThen, kRepeat, kEither, kBoth, kNot, kMultiples };
    struct Node {
        Kind kind;
        std::vector<Language> parts;
        int a = 0, b = 0;  // a set's number; the least and most repetitions; or modulus and remainder
        bool nullable = false;
        bool operator==(const Node&) const = default;
    };
    struct NodeHash {
        size_t operator()(const Node& node) const;
    };
    // What must follow a place in a pattern, if it is the text's start and if it is not.
    struct Rest {
        Language at_start, later;
    };

    Language intern(Node node);
    int set_number(const CharSet& chars);
    Language combine(Kind kind, std::vector<Language> parts);
    Language plain(const Regex& regex);
    Rest before(const Regex& regex, Rest rest);
    Language derivative(Language language, char32_t c);
    const std::vector<int>& first_sets(Language language);
    const std::vector<CharSet>& classes(Language language);

    WorkLimit& limit_;
    std::unordered_map<Node, Language, NodeHash> numbers_;
    std::vector<const Node*> nodes_;
    std::map<CharSet, int> set_numbers_;
    std::vector<const CharSet*> sets_;
    std::unordered_map<uint64_t, Language> derivatives_;
    std::unordered_map<Language, std::vector<int>> first_sets_;
    std::map<std::vector<int>, std::vector<CharSet>> classes_;
    std::map<std::u32string, Language> patterns_;
};

}  // namespace pydflash
