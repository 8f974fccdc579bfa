#include "text/regex.h"

#include <map>
#include <optional>

#include "core/checks.h"

namespace pydflash {
namespace {

constexpr int kMaxGroupDepth = 64;
constexpr size_t kMaxLength = 4096;

class RegexParser {
public:
    RegexParser(std::u32string_view pattern, Spaces spaces) : rest_(pattern), spaces_(spaces) {}

    Regex parse() {
        require(rest_.size() <= kMaxLength, "it is longer than ", kMaxLength, " characters");
        Regex regex = choice(0);
        require(rest_.empty(), "a ')' closes nothing");
        return regex;
    }

private:
    bool take(std::u32string_view text) {
        const bool found = rest_.starts_with(text);
        if (found) rest_.remove_prefix(text.size());
        return found;
    }

    char32_t next() {
        require(!rest_.empty(), "it ends too early");
        const char32_t c = rest_[0];
        rest_.remove_prefix(1);
        return c;
    }

    std::u32string_view until(char32_t closing) {
        const std::u32string_view text = rest_.substr(0, rest_.find(closing));
        rest_.remove_prefix(text.size());
        next();
        return text;
    }

    Regex choice(int depth) {
        require(depth <= kMaxGroupDepth, "it nests deeper than ", kMaxGroupDepth);
        Regex all{Regex::kChoice};
        do {
            Regex& sequence = all.parts.emplace_back();
            while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')')
                sequence.parts.push_back(repeated(atom(depth)));
        } while (take(U"|"));
        return all;
    }

    Regex atom(int depth) {
        require(!counts(), "a repetition has nothing to repeat");
        if (take(U"^") || take(U"\\A")) return {Regex::kStart};
        if (take(U"$") || take(U"\\Z") || take(U"\\z")) return {Regex::kEnd};
        require(!take(U"\\b") && !take(U"\\B"), "word boundaries are not supported");
        if (take(U"(")) return group(depth);
        if (take(U".")) return {Regex::kChars, {}, ~CharSet({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}})};
        return {Regex::kChars, {}, take(U"[") ? character_class() : character()};
    }

    Regex group(int depth) {
        require(!take(U"?<=") && !take(U"?<!"), "lookbehind is not supported");
        Regex group{take(U"?=")   ? Regex::kLookahead
                    : take(U"?!") ? Regex::kNegativeLookahead
                                  : Regex::kSequence};
        if (group.kind == Regex::kSequence && !take(U"?:")) {
            if (take(U"?<") || take(U"?P<")) until('>');
            require(!take(U"?"), "flags and special groups are not supported");
        }
        group.parts.push_back(choice(depth + 1));
        require(take(U")"), "a '(' is not closed");
        return group;
    }

    std::optional<int> number() {
        std::optional<int> value;
        while (!rest_.empty() && rest_[0] >= '0' && rest_[0] <= '9') {
            require(value.value_or(0) < 100'000'000, "a count has more than 9 digits");
            value = value.value_or(0) * 10 + (next() - '0');
        }
        return value;
    }

    // The fewest and most repetitions, if a quantifier comes next. Any other "{" is a character.
    std::optional<std::pair<int, int>> counts() {
        if (take(U"*")) return {{0, Regex::kUnbounded}};
        if (take(U"+")) return {{1, Regex::kUnbounded}};
        if (take(U"?")) return {{0, 1}};
        const std::u32string_view before = rest_;
        if (const std::optional<int> min = take(U"{") ? number() : std::nullopt) {
            const int max = take(U",") ? number().value_or(Regex::kUnbounded) : *min;
            if (take(U"}")) return {{*min, max}};
        }
        rest_ = before;
        return {};
    }

    Regex repeated(Regex item) {
        const auto range = counts();
        if (!range) return item;
        require(range->first <= range->second, "a repetition's minimum is over its maximum");
        Regex repeat{Regex::kRepeat, {}, {}, range->first, range->second, take(U"?")};
        repeat.parts.push_back(std::move(item));
        return repeat;
    }

    CharSet character_class() {
        const auto is_single = [](const CharSet& set) {
            return set.ranges().size() == 1 && set.ranges()[0].first == set.ranges()[0].second;
        };
        const bool negated = take(U"^");
        std::vector<CharSet::Range> all;
        while (!take(U"]")) {
            require(!rest_.starts_with(U"[:"), "POSIX classes are not supported");
            CharSet item = character();
            if (is_single(item) && !rest_.starts_with(U"-]") && take(U"-")) {
                const CharSet last = character();
                require(!is_single(last) || item <= last, "a range of characters falls");
                item = is_single(last) ? CharSet(item.ranges()[0].first, last.ranges()[0].first)
                                       : item | CharSet('-', '-') | last;
            }
            all.insert(all.end(), item.ranges().begin(), item.ranges().end());
        }
        return negated ? ~CharSet(all) : CharSet(all);
    }

    CharSet character() {
        const bool escaped = take(U"\\");
        char32_t c = next();
        if (escaped && std::u32string_view(U"dswp").find(c | 32) != std::string::npos)
            return c & 32 ? shorthand(c) : ~shorthand(c | 32);
        if (escaped) c = escape(c);
        return {c, c};
    }

    CharSet shorthand(char32_t letter) {
        if (letter == 'd') return {'0', '9'};
        if (letter == 'w') return CharSet({{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
        if (letter == 's') {
            const CharSet ascii({{'\t', '\r'}, {' ', ' '}});
            return spaces_ == Spaces::kAscii
                       ? ascii
                       : ascii | unicode_categories().at(U"Z") | CharSet(0xFEFF, 0xFEFF);
        }
        const std::u32string name = take(U"{") ? std::u32string(until('}')) : std::u32string(1, next());
        const auto category = unicode_categories().find(name);
        require(category != unicode_categories().end(), "\\p{", encode_utf8(name), "} is not supported");
        return category->second;
    }

    char32_t escape(char32_t c) {
        if (const size_t simple = std::u32string_view(U"btnvfr").find(c); simple != std::string::npos)
            return U"\b\t\n\v\f\r"[simple];
        if (c == '0') return 0;
        if (c == 'c') return next() % 32;
        if (c == 'x' || c == 'u') {
            if (take(U"{")) return hexadecimal(until('}'));
            const char32_t unit = hexadecimal(c == 'x' ? 2 : 4);
            if (unit < 0xD800 || unit > 0xDBFF || !take(U"\\u")) return unit;
            const char32_t trailing = hexadecimal(4);
            require(trailing >= 0xDC00 && trailing <= 0xDFFF, "a surrogate has no partner");
            return 0x10000 + ((unit - 0xD800) << 10) + (trailing - 0xDC00);
        }
        require(c != 'k' && (c < '1' || c > '9'), "backreferences are not supported");
        require(c >= 128 || !std::isalpha(c), "\\", static_cast<char>(c), " is not supported");
        return c;
    }

    char32_t hexadecimal(int count) {
        std::u32string digits;
        while (count--) digits += next();
        return hexadecimal(digits);
    }

    static char32_t hexadecimal(std::u32string_view digits) {
        char32_t value = 0;
        for (char32_t digit : digits) {
            require(digit < 128 && std::isxdigit(digit), "an escape lacks a hexadecimal digit");
            value = value * 16 + (digit <= '9' ? digit - '0' : (digit | 32) - 'a' + 10);
            require(value <= kLastChar, "an escape is past the last code point");
        }
        return value;
    }

    std::u32string_view rest_;
    const Spaces spaces_;
};

}  // namespace

Regex parse_regex(std::u32string_view pattern, Spaces spaces) {
    return RegexParser(pattern, spaces).parse();
}

}  // namespace pydflash
