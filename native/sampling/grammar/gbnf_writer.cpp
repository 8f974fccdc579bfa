#include "sampling/grammar/gbnf_writer.h"

#include "core/checks.h"
#include "sampling/grammar/grammar.h"

namespace pydflash {
namespace {

// White space and digits are limited, so that a model cannot go on with them for ever. An escaped surrogate
// comes only in a pair, which is one character.
constexpr const char* kCommonRules = R"(space ::= "" | " " | "\n"{1,2} [ \t]{0,20}
char ::= [^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" code-point)
code-point ::= ([0-9a-cefA-CEF] hex | [dD] [0-7]) hex hex | [dD] [89abAB] hex hex "\\u" [dD] [c-fC-F] hex hex
hex ::= [0-9a-fA-F]
integer ::= "-"? ("0" | [1-9] [0-9]{0,18})
number ::= integer ("." [0-9]{1,16})? ([eE] [-+]? [0-9]{1,2})?
)";

std::string hexadecimal(char32_t c, int digits) {
    std::string text;
    while (digits--) text += "0123456789abcdef"[c >> 4 * digits & 15];
    return text;
}

std::string class_member(char32_t c) {
    if (c < 128 && std::isalnum(c)) return {static_cast<char>(c)};
    return c < 256     ? "\\x" + hexadecimal(c, 2)
           : c < 65536 ? "\\u" + hexadecimal(c, 4)
                       : "\\U" + hexadecimal(c, 8);
}

}  // namespace

Gbnf Gbnf::literal(const std::string& text) {
    Gbnf quoted = "\"";
    for (char c : text) quoted.text += c == '"' || c == '\\' ? std::string{'\\', c} : std::string{c};
    quoted.text += '"';
    return quoted;
}

Gbnf& Gbnf::operator+=(const Gbnf& next) {
    if (!text.empty() && !next.text.empty()) text += ' ';
    text += next.text;
    needs.insert(needs.end(), next.needs.begin(), next.needs.end());
    return *this;
}

Gbnf GbnfWriter::declare() {
    Gbnf rule;
    rule.text = "r" + std::to_string(rules_.size());
    rule.needs.push_back(rules_.size());
    rules_.emplace_back();
    return rule;
}

void GbnfWriter::define(const Gbnf& rule, std::vector<Gbnf> alternatives) {
    bytes_ += rule.text.size() + 3;
    for (const Gbnf& alternative : alternatives) bytes_ += alternative.text.size() + 3;
    require(bytes_ <= kMaxGrammarBytes, "its grammar is longer than ", kMaxGrammarBytes, " bytes");
    rules_[rule.needs[0]] = std::move(alternatives);
}

Gbnf GbnfWriter::rule(std::vector<Gbnf> alternatives) {
    const Gbnf rule = declare();
    define(rule, std::move(alternatives));
    return rule;
}

Gbnf GbnfWriter::repeat(const Gbnf& item, int min, int max) {
    if (min > max) return rule({});
    Gbnf repeated = rule({item});
    repeated.text +=
        "{" + std::to_string(min) + "," + (max == Regex::kUnbounded ? "" : std::to_string(max)) + "}";
    if (min == 0) repeated.needs.clear();
    return repeated;
}

Gbnf GbnfWriter::characters(const CharSet& chars) {
    if (const auto known = characters_.find(chars); known != characters_.end()) return known->second;
    const CharSet escaped({{0, 0x1F}, {'"', '"'}, {'\\', '\\'}}), plain = chars & ~escaped;
    std::vector<Gbnf> ways;
    std::string members;
    for (const auto& [low, high] : plain.ranges())
        members += class_member(low) + (low < high ? "-" + class_member(high) : "");
    if (!members.empty()) ways.emplace_back(("[" + members + "]").c_str());

    Gbnf after_backslash;
    const auto allow = [&](const std::string& text) {
        after_backslash += Gbnf(after_backslash.text.empty() ? "" : "|") + Gbnf::literal(text);
    };
    for (char32_t c = 0; c <= '\\'; c++) {
        if (!escaped.contains(c) || !chars.contains(c)) continue;
        const size_t letter = std::string_view("\"\\\b\f\n\r\t").find(c);
        allow(letter == std::string::npos ? "u" + hexadecimal(c, 4) : std::string{"\"\\bfnrt"[letter]});
    }
    if (!after_backslash.text.empty()) ways.push_back(Gbnf::literal("\\") + "(" + after_backslash + ")");
    return characters_[chars] = ways.size() == 1 && members.size() == 1 ? ways[0] : rule(ways);
}

Gbnf GbnfWriter::automaton(const Dfa& dfa) {
    if (dfa.empty()) return rule({});
    std::vector<Gbnf> states;
    while (states.size() < dfa.size()) states.push_back(declare());
    for (size_t state = 0; state < dfa.size(); state++) {
        std::vector<Gbnf> ways(dfa[state].accepting, "\"\"");
        for (const auto& [target, chars] : dfa[state].edges)
            ways.push_back(characters(chars) + states[target]);
        define(states[state], std::move(ways));
    }
    return states[0];
}

std::optional<std::string> GbnfWriter::text(const Gbnf& root) const {
    // A rule can be finished once all that one of its alternatives needs can be.
    std::vector<bool> finishes(rules_.size());
    std::vector<int> ready;
    std::vector<std::pair<int, size_t>> unmet;  // for each alternative: its rule, and a count of needs
    std::vector<std::vector<int>> users(rules_.size());  // of each rule, as places in `unmet`
    for (size_t rule = 0; rule < rules_.size(); rule++) {
        for (const Gbnf& alternative : rules_[rule]) {
            for (int need : alternative.needs) users[need].push_back(unmet.size());
            unmet.emplace_back(rule, alternative.needs.size());
            if (alternative.needs.empty()) ready.push_back(rule);
        }
    }
    for (size_t i = 0; i < ready.size(); i++) {
        if (finishes[ready[i]]) continue;
        finishes[ready[i]] = true;
        for (int user : users[ready[i]]) {
            if (--unmet[user].second == 0) ready.push_back(unmet[user].first);
        }
    }

    const auto can_finish = [&](const Gbnf& sequence) {
        return std::ranges::all_of(sequence.needs, [&](int need) { return finishes[need]; });
    };
    if (!can_finish(root)) return {};
    std::string text = "root ::= " + root.text + "\n" + kCommonRules;
    for (size_t rule = 0; rule < rules_.size(); rule++) {
        std::string body;
        for (const Gbnf& alternative : rules_[rule]) {
            if (can_finish(alternative))
                body += (body.empty() ? "" : " | ") + (alternative.text.empty() ? "\"\"" : alternative.text);
        }
        text += "r" + std::to_string(rule) + " ::= " + (body.empty() ? R"([^\x00-\U0010ffff])" : body) + "\n";
    }
    require(text.size() <= kMaxGrammarBytes, "its grammar is longer than ", kMaxGrammarBytes, " bytes");
    return text;
}

}  // namespace pydflash
