#include "sampling/grammar/grammar.h"

#include <map>
#include <unordered_map>

#include "core/checks.h"

namespace pydflash {
namespace {

constexpr int kMaxNesting = 256;
constexpr size_t kMaxSymbols = 2 << 20;
constexpr int64_t kUnbounded = INT64_MAX;

using Symbol = Grammar::Symbol;
using Sequence = std::vector<Symbol>;

Symbol byte_range(char low, char high) {
    return {Symbol::kByte, static_cast<uint8_t>(low), static_cast<uint8_t>(high)};
}

// Cuts a range of characters until each part is a plain product of byte ranges in UTF-8.
void add_utf8_sequences(char32_t low, char32_t high, std::vector<Sequence>& sequences) {
    const auto cut_after = [&](char32_t last) {
        add_utf8_sequences(low, last, sequences);
        add_utf8_sequences(last + 1, high, sequences);
    };
    for (char32_t last_of_length : {0x7F, 0x7FF, 0xFFFF}) {
        if (low <= last_of_length && last_of_length < high) return cut_after(last_of_length);
    }
    for (char32_t trailing_bits : {0x3F, 0xFFF, 0x3FFFF}) {
        if (high < 0x80 || (low | trailing_bits) == (high | trailing_bits)) break;
        if (low & trailing_bits) return cut_after(low | trailing_bits);
        if (~high & trailing_bits) return cut_after((high & ~trailing_bits) - 1);
    }
    const std::string first = encode_utf8({&low, 1}), last = encode_utf8({&high, 1});
    Sequence& sequence = sequences.emplace_back();
    for (size_t i = 0; i < first.size(); i++) sequence.push_back(byte_range(first[i], last[i]));
}

// Reads llama.cpp's GBNF. Its own parser copies what is repeated, which a short grammar can make gigabytes.
class Parser {
public:
    Parser(const std::string& gbnf, const Grammar::Tokenize& tokenize, Grammar& grammar)
        : text_(decode_utf8(gbnf)), tokenize_(tokenize), grammar_(grammar) {}

    // Returns each rule's name. A rule made for a group or a repetition has that of the rule around it.
    std::vector<std::u32string_view> parse() {
        grammar_.symbols = {named_rule(U"root"), {Symbol::kAccept}, {}};
        for (skip_space(true); at_ < text_.size(); skip_space(true)) {
            current_ = name();
            const int rule = named_rule(current_).index;
            skip_space(false);
            expect(take(':') && take(':') && take('='), "::=");
            skip_space(true);
            define(rule, alternatives(0));
            expect(at_ == text_.size() || take('\n') || take('\r'), "a line end");
        }
        for (size_t rule = 0; rule < names_.size(); rule++) {
            if (grammar_.rules[rule].first >= 0) continue;
            throw std::invalid_argument("the grammar has no rule called " +
                                        encode_utf8(names_[rule].substr(0, 80)));
        }
        grammar_.named_tokens = CharSet(named_tokens_);
        return names_;
    }

private:
    char32_t peek(size_t ahead = 0) const { return at_ + ahead < text_.size() ? text_[at_ + ahead] : 0; }
    bool take(char32_t c) { return peek() == c && ++at_; }
    bool at_digit() const { return peek() >= '0' && peek() <= '9'; }
    bool at_name() const {
        return at_digit() || peek() == '-' || ((peek() | 32) >= 'a' && (peek() | 32) <= 'z');
    }

    void expect(bool found, const char* what) const {
        if (found) return;
        const std::u32string_view before(text_.data(), at_),
            rest = std::u32string_view(text_).substr(at_, 40);
        throw std::invalid_argument(concat("the grammar is not valid GBNF: expected ", what, " in line ",
                                           std::ranges::count(before, '\n') + 1, ", at '",
                                           encode_utf8(rest.substr(0, rest.find('\n'))), "'"));
    }

    void skip_space(bool line_ends) {
        while (take(' ') || take('\t') || (line_ends && (take('\n') || take('\r'))) || peek() == '#') {
            if (peek() == '#') at_ = std::min(text_.find_first_of(U"\r\n", at_), text_.size());
        }
    }

    std::u32string_view name() {
        const size_t start = at_;
        expect(at_name(), "a rule's name");
        while (at_name()) at_++;
        return std::u32string_view(text_).substr(start, at_ - start);
    }

    int64_t number() {
        expect(at_digit(), "a number");
        int64_t value = 0;
        while (at_digit()) {
            value = value * 10 + (text_[at_++] - '0');
            expect(value <= INT32_MAX, "a number below 2147483648");
        }
        return value;
    }

    char32_t character() {
        expect(at_ < text_.size(), "a closing quote or bracket");
        if (!take('\\')) return text_[at_++];
        if (const size_t simple = std::u32string_view(U"trn\\\"[]-").find(peek());
            simple != std::string::npos)
            return at_++, U"\t\r\n\\\"[]-"[simple];
        const int digits = take('x') ? 2 : take('u') ? 4 : take('U') ? 8 : 0;
        expect(digits, "a known escape");
        char32_t value = 0;
        for (int i = 0; i < digits; i++, at_++) {
            expect(peek() < 128 && std::isxdigit(peek()), "a hexadecimal digit");
            value = value * 16 + (at_digit() ? peek() - '0' : (peek() | 32) - 'a' + 10);
        }
        return value;
    }

    std::vector<Sequence> alternatives(int depth) {
        require(depth <= kMaxNesting, "the grammar nests deeper than ", kMaxNesting);
        std::vector<Sequence> all = {sequence(depth)};
        while (take('|')) {
            skip_space(true);
            all.push_back(sequence(depth));
        }
        return all;
    }

    Sequence sequence(int depth) {
        Sequence symbols;
        for (size_t last_item = 0;; skip_space(depth > 0)) {
            if (peek() == '*' || peek() == '+' || peek() == '?' || peek() == '{') {
                expect(last_item < symbols.size(), "something to repeat");
                const Sequence item(symbols.begin() + last_item, symbols.end());
                symbols.resize(last_item);
                symbols.push_back(repetition(item.size() == 1 ? item[0] : new_rule({item}), depth));
                continue;
            }
            last_item = symbols.size();
            if (take('"')) {
                while (!take('"')) add_character(character(), symbols);
            } else if (take('[')) {
                if (!take(']')) symbols.push_back(character_class());
            } else if (take('.')) {
                symbols.push_back(one_of(CharSet::any()));
            } else if (peek() == '<' || peek() == '!') {
                symbols.push_back(token_set());
            } else if (take('(')) {
                skip_space(true);
                symbols.push_back(new_rule(alternatives(depth + 1)));
                expect(take(')'), "')'");
            } else if (at_name()) {
                symbols.push_back(named_rule(name()));
            } else {
                return symbols;
            }
        }
    }

    void add_character(char32_t c, Sequence& symbols) {
        if (c >= 0xD800 && !CharSet::any().contains(c)) return symbols.push_back(one_of({}));
        for (char byte : encode_utf8({&c, 1})) symbols.push_back(byte_range(byte, byte));
    }

    Symbol character_class() {
        const bool negated = take('^');
        std::vector<CharSet::Range> ranges;
        while (!take(']')) {
            const char32_t low = character();
            const char32_t high = peek(1) != ']' && take('-') ? character() : low;
            ranges.emplace_back(low, std::min(high, kLastChar));
        }
        return one_of(negated ? ~CharSet(ranges) : CharSet(ranges));
    }

    Symbol one_of(const CharSet& chars) {
        if (const auto known = classes_.find(chars); known != classes_.end()) return known->second;
        const CharSet encodable = chars & CharSet::any();
        std::vector<Sequence> sequences;
        for (const auto& [low, high] : encodable.ranges()) add_utf8_sequences(low, high, sequences);
        const bool one_byte = sequences.size() == 1 && sequences[0].size() == 1;
        return classes_[chars] = one_byte ? sequences[0][0] : new_rule(sequences);
    }

    // <text>, or ids as in <[1,5-9]>; after a "!", any other token.
    Symbol token_set() {
        const bool negated = take('!');
        const size_t start = at_;
        expect(take('<'), "'<'");
        std::vector<CharSet::Range> ids;
        if (take('[')) {
            do {
                const int64_t low = number(), high = take('-') ? number() : low;
                expect(low <= high, "a rising range of token ids");
                ids.emplace_back(low, high);
            } while (take(','));
            expect(take(']') && take('>'), "']>'");
        } else {
            const size_t end = text_.find('>', at_);
            expect(end != std::string::npos, "'>'");
            const std::string text = encode_utf8(std::u32string_view(text_).substr(start, end + 1 - start));
            auto [known, is_new] = tokens_.try_emplace(text);
            if (is_new && text.size() <= 1024) known->second = tokenize_(text);
            expect(known->second.size() == 1, "the text of one token");
            ids.emplace_back(known->second[0], known->second[0]);
            at_ = end + 1;
        }
        named_tokens_.insert(named_tokens_.end(), ids.begin(), ids.end());
        grammar_.token_sets.push_back({CharSet(ids), negated});
        return {Symbol::kToken, 0, 0, static_cast<int>(grammar_.token_sets.size() - 1)};
    }

    Symbol repetition(Symbol item, int depth) {
        int64_t min = peek() == '+', max = peek() == '?' ? 1 : kUnbounded;
        if (text_[at_++] == '{') {
            skip_space(depth > 0);
            min = max = number();
            skip_space(depth > 0);
            if (take(',')) {
                skip_space(depth > 0);
                max = at_digit() ? number() : kUnbounded;
                skip_space(depth > 0);
            }
            expect(min <= max, "a maximum of at least the minimum");
            expect(take('}'), "'}'");
        }
        if (min == 0) return at_most(item, max);
        if (min == max) return exactly(item, min);
        return new_rule({{exactly(item, min), at_most(item, max == kUnbounded ? max : max - min)}});
    }

    // Both repeat pairs of the item half as often, so a count of n takes about log n rules.
    Symbol exactly(Symbol item, int64_t count) {
        if (count == 1) return item;
        const Symbol pairs = exactly(new_rule({{item, item}}), count / 2);
        return count % 2 ? new_rule({{item, pairs}}) : pairs;
    }

    Symbol at_most(Symbol item, int64_t count) {
        if (count == 0) return new_rule({Sequence{}});
        if (count == 1) return new_rule({{item}, {}});
        if (count == kUnbounded) {
            const Symbol loop = declare(current_);
            define(loop.index, {{item, loop}, {}});
            return loop;
        }
        if (count % 2 == 0 || count < 32) return new_rule({{item, at_most(item, count - 1)}, {}});
        return new_rule({{at_most(new_rule({{item, item}}), count / 2), at_most(item, 1)}});
    }

    Symbol declare(std::u32string_view name) {
        names_.push_back(name);
        grammar_.rules.emplace_back();
        return {Symbol::kRule, 0, 0, static_cast<int>(grammar_.rules.size() - 1)};
    }

    Symbol named_rule(std::u32string_view name) {
        const auto [known, is_new] = by_name_.try_emplace(name);
        if (is_new) known->second = declare(name);
        return known->second;
    }

    Symbol new_rule(const std::vector<Sequence>& alternatives) {
        const Symbol rule = declare(current_);
        define(rule.index, alternatives);
        return rule;
    }

    void define(int rule, const std::vector<Sequence>& alternatives) {
        grammar_.rules[rule] = {static_cast<int>(grammar_.starts.size()),
                                static_cast<int>(alternatives.size())};
        for (const Sequence& sequence : alternatives) {
            grammar_.starts.push_back(grammar_.symbols.size());
            grammar_.symbols.insert(grammar_.symbols.end(), sequence.begin(), sequence.end());
            grammar_.symbols.emplace_back();
        }
        require(grammar_.symbols.size() <= kMaxSymbols, "the grammar compiles to more than ", kMaxSymbols,
                " symbols");
    }

    const std::u32string text_;
    const Grammar::Tokenize& tokenize_;
    Grammar& grammar_;
    size_t at_ = 0;
    std::u32string_view current_;
    std::vector<std::u32string_view> names_;
    std::unordered_map<std::u32string_view, Symbol> by_name_;
    std::map<CharSet, Symbol> classes_;
    std::map<std::string, std::vector<int32_t>> tokens_;
    std::vector<CharSet::Range> named_tokens_;
};

// Walks each alternative as far as its symbols are nullable. One that meets a rule not yet known to be
// nullable waits there until it is.
void find_nullable_rules(Grammar& grammar) {
    struct Walk {
        int rule, position;
    };
    std::vector<Walk> walks;
    std::vector<std::vector<Walk>> waiting(grammar.rules.size());
    for (int rule = 0; rule < std::ssize(grammar.rules); rule++) {
        for (int start : grammar.alternatives(rule)) walks.push_back({rule, start});
    }
    while (!walks.empty()) {
        const Walk walk = walks.back();
        walks.pop_back();
        const Symbol symbol = grammar.symbols[walk.position];
        if (symbol.kind == Symbol::kRule) {
            auto& list = grammar.rules[symbol.index].nullable ? walks : waiting[symbol.index];
            list.push_back({walk.rule, walk.position + 1});
        } else if (symbol.kind == Symbol::kEnd && !grammar.rules[walk.rule].nullable) {
            grammar.rules[walk.rule].nullable = true;
            walks.insert(walks.end(), waiting[walk.rule].begin(), waiting[walk.rule].end());
        }
    }
}

// Calls `visit(rule, callee, is_last)` for each rule that another can begin with.
void for_each_first_call(const Grammar& grammar, const std::function<void(int, int, bool)>& visit) {
    for (int rule = 0; rule < std::ssize(grammar.rules); rule++) {
        for (int start : grammar.alternatives(rule)) {
            for (const Symbol* symbol = &grammar.symbols[start]; symbol->kind == Symbol::kRule; symbol++) {
                visit(rule, symbol->index, symbol[1].kind == Symbol::kEnd);
                if (!grammar.rules[symbol->index].nullable) break;
            }
        }
    }
}

// Numbers the strongly connected components of those calls in topological order (Kosaraju's algorithm).
void rank_rules(Grammar& grammar) {
    std::vector<std::vector<int>> callees(grammar.rules.size()), callers(grammar.rules.size());
    for_each_first_call(grammar, [&](int rule, int callee, bool) {
        callees[rule].push_back(callee);
        callers[callee].push_back(rule);
    });
    std::vector<int> finished, stack;
    std::vector<bool> seen(grammar.rules.size());
    const auto enter = [&](int rule) {
        if (!seen[rule]) stack.push_back(rule);
        seen[rule] = true;
    };
    for (int first = 0; first < std::ssize(grammar.rules); first++) {
        for (enter(first); !stack.empty();) {
            std::vector<int>& left = callees[stack.back()];
            if (left.empty()) {
                finished.push_back(stack.back());
                stack.pop_back();
            } else {
                enter(left.back());
                left.pop_back();
            }
        }
    }
    seen.assign(seen.size(), false);
    for (int rank = 0; rank < std::ssize(finished); rank++) {
        for (enter(finished.rbegin()[rank]); !stack.empty();) {
            const int rule = stack.back();
            stack.pop_back();
            grammar.rules[rule].rank = rank;
            for (int caller : callers[rule]) enter(caller);
        }
    }
}

}  // namespace

Grammar::Grammar(const std::string& gbnf, const Tokenize& tokenize) {
    require(gbnf.size() <= kMaxGrammarBytes, "the grammar is longer than ", kMaxGrammarBytes, " bytes");
    Parser parser(gbnf, tokenize, *this);
    const std::vector<std::u32string_view> names = parser.parse();
    find_nullable_rules(*this);
    rank_rules(*this);
    // A circle of calls in last place, as in ("a"?)*, leaves nothing to return to, and so does no harm.
    for_each_first_call(*this, [&](int rule, int callee, bool is_last) {
        if (is_last || rules[rule].rank != rules[callee].rank) return;
        throw std::invalid_argument("the grammar has left recursion in the rule " +
                                    encode_utf8(names[rule].substr(0, 80)));
    });
}

}  // namespace pydflash
