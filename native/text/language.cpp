#include "text/language.h"

#include "core/checks.h"

namespace pydflash {
namespace {

constexpr size_t kMaxStates = 30'000;

bool has_assertion(const Regex& regex) {
    return regex.kind >= Regex::kStart || std::ranges::any_of(regex.parts, has_assertion);
}

void sort_and_deduplicate(std::vector<int>& values) {
    std::ranges::sort(values);
    values.erase(std::unique(values.begin(), values.end()), values.end());
}

Dfa without_dead_ends(const Dfa& dfa) {
    std::vector<std::vector<int>> sources(dfa.size());
    std::vector<int> live, number(dfa.size(), -1);
    for (int state = 0; state < std::ssize(dfa); state++) {
        for (const auto& [target, chars] : dfa[state].edges) sources[target].push_back(state);
        if (dfa[state].accepting) live.push_back(state), number[state] = 0;
    }
    for (size_t i = 0; i < live.size(); i++) {
        for (int source : sources[live[i]]) {
            if (number[source] < 0) live.push_back(source), number[source] = 0;
        }
    }
    std::ranges::sort(live);
    for (size_t i = 0; i < live.size(); i++) number[live[i]] = i;
    Dfa pruned;
    for (int state : live) {
        pruned.push_back({dfa[state].accepting});
        for (const auto& [target, chars] : dfa[state].edges) {
            if (number[target] >= 0) pruned.back().edges[number[target]] = chars;
        }
    }
    return pruned;
}

}  // namespace

void WorkLimit::spend(size_t work) {
    left_ -= work;
    require(left_ >= 0, "it takes too much work to compile");
}

size_t Languages::NodeHash::operator()(const Node& node) const {
    size_t hash = (node.kind * size_t{1000003} + node.a) * 1000003 + node.b;
    for (Language part : node.parts) hash = hash * 1000003 + part;
    return hash;
}

Languages::Languages(WorkLimit& limit) : limit_(limit) {
    intern({kNoText});
    intern({kEmpty, {}, 0, 0, true});
    intern({kNot, {kNothing}, 0, 0, true});
}

Language Languages::intern(Node node) {
    limit_.spend(8 + node.parts.size());
    const auto [known, is_new] = numbers_.try_emplace(std::move(node), nodes_.size());
    if (is_new) {
        limit_.spend(24);
        nodes_.push_back(&known->first);
    }
    return known->second;
}

int Languages::set_number(const CharSet& chars) {
    limit_.spend(chars.ranges().size());
    const auto [known, is_new] = set_numbers_.try_emplace(chars, sets_.size());
    if (is_new) sets_.push_back(&known->first);
    return known->second;
}

Language Languages::one_of(const CharSet& chars) {
    return intern({kChars, {}, set_number(chars)});
}

Language Languages::literal(std::u32string_view text) {
    Language language = kEmptyText;
    for (auto c = text.rbegin(); c != text.rend(); c++) language = then(one_of({*c, *c}), language);
    return language;
}

Language Languages::then(Language first, Language second) {
    if (first == kNothing || second == kNothing) return kNothing;
    if (first == kEmptyText || (second == kAnyText && nodes_[first]->nullable)) return second;
    if (second == kEmptyText) return first;
    return intern({kThen, {first, second}, 0, 0, nodes_[first]->nullable && nodes_[second]->nullable});
}

Language Languages::repeat(Language item, int min, int max) {
    if (min > max) return kNothing;
    if (max == 0 || item == kEmptyText) return kEmptyText;
    if (min == 1 && max == 1) return item;
    if (nodes_[item]->nullable) min = 0;
    return intern({kRepeat, {item}, min, max, min == 0});
}

Language Languages::other_than(Language language) {
    const Node& node = *nodes_[language];
    return node.kind == kNot ? node.parts[0] : intern({kNot, {language}, 0, 0, !node.nullable});
}

Language Languages::multiples(int modulus, int remainder) {
    return modulus == 1 ? kAnyText : intern({kMultiples, {}, modulus, remainder, remainder == 0});
}

// Flat, sorted and without repeats, which is what keeps the count of derivatives finite.
Language Languages::combine(Kind kind, std::vector<Language> parts) {
    const Language neutral = kind == kEither ? kNothing : kAnyText, decisive = kNothing + kAnyText - neutral;
    std::vector<Language> flat;
    for (Language part : parts) {
        if (part == decisive) return decisive;
        const Node& node = *nodes_[part];
        if (node.kind == kind) flat.insert(flat.end(), node.parts.begin(), node.parts.end());
        if (node.kind != kind && part != neutral) flat.push_back(part);
    }
    limit_.spend(flat.size());
    sort_and_deduplicate(flat);
    if (flat.size() < 2) return flat.empty() ? neutral : flat[0];
    const auto count = std::ranges::count_if(flat, [&](Language part) { return nodes_[part]->nullable; });
    const bool nullable = kind == kEither ? count > 0 : count == std::ssize(flat);
    if (kind == kBoth && flat[0] == kEmptyText) return nullable ? kEmptyText : kNothing;
    return intern({kind, std::move(flat), 0, 0, nullable});
}

Language Languages::plain(const Regex& regex) {
    if (regex.kind == Regex::kChars) return one_of(regex.chars);
    std::vector<Language> parts;
    for (const Regex& part : regex.parts) parts.push_back(plain(part));
    if (regex.kind == Regex::kChoice) return either(parts);
    if (regex.kind == Regex::kRepeat) return repeat(parts[0], regex.min, regex.max);
    Language sequence = kEmptyText;
    for (auto part = parts.rbegin(); part != parts.rend(); part++) sequence = then(*part, sequence);
    return sequence;
}

// A pattern is read from its end, so that an anchor or a lookahead is a condition on all that follows it.
Languages::Rest Languages::before(const Regex& regex, Rest rest) {
    if (!has_assertion(regex)) {
        const Language own = plain(regex), later = then(own, rest.later);
        if (!nodes_[own]->nullable || rest.at_start == rest.later) return {later, later};
        return {either({then(both({own, other_than(kEmptyText)}), rest.later), rest.at_start}), later};
    }
    const auto meeting = [&](Rest condition) -> Rest {
        return {both({condition.at_start, rest.at_start}), both({condition.later, rest.later})};
    };
    switch (regex.kind) {
        case Regex::kStart: return meeting({kAnyText, kNothing});
        case Regex::kEnd: return meeting({kEmptyText, kEmptyText});
        case Regex::kLookahead: return meeting(before(regex.parts[0], {kAnyText, kAnyText}));
        case Regex::kNegativeLookahead: {
            const Rest found = before(regex.parts[0], {kAnyText, kAnyText});
            return meeting({other_than(found.at_start), other_than(found.later)});
        }
        case Regex::kSequence:
            for (auto part = regex.parts.rbegin(); part != regex.parts.rend(); part++)
                rest = before(*part, rest);
            return rest;
        default:
            require(regex.kind == Regex::kChoice || regex.max == 1,
                    "anchors and lookahead are not supported inside a repetition");
            Rest ways = regex.kind == Regex::kRepeat && regex.min == 0 ? rest : Rest{kNothing, kNothing};
            for (const Regex& part : regex.parts) {
                const Rest way = before(part, rest);
                ways = {either({ways.at_start, way.at_start}), either({ways.later, way.later})};
            }
            return ways;
    }
}

Language Languages::matching(std::u32string_view pattern) {
    limit_.spend(8 * pattern.size());
    const std::u32string key(pattern);
    if (const auto known = patterns_.find(key); known != patterns_.end()) return known->second;
    // A Unicode category, as in \p{L}, has hundreds of ranges.
    for (size_t i = 1; i < pattern.size(); i++) {
        if (pattern[i - 1] == '\\' && (pattern[i] == 'p' || pattern[i] == 'P')) limit_.spend(2000);
    }
    const Rest match = before(parse_regex(pattern), {kAnyText, kAnyText});
    return patterns_[key] = either({match.at_start, then(other_than(kEmptyText), match.later)});
}

// What may follow `c` in the texts that begin with it.
Language Languages::derivative(Language language, char32_t c) {
    limit_.spend(1);
    const Node& node = *nodes_[language];
    if (language <= kAnyText) return language == kAnyText ? kAnyText : kNothing;
    if (node.kind == kChars) return sets_[node.a]->contains(c) ? kEmptyText : kNothing;
    if (node.kind == kThen && !nodes_[node.parts[0]]->nullable)
        return then(derivative(node.parts[0], c), node.parts[1]);
    if (node.kind == kMultiples)
        return c < '0' || c > '9' ? language : multiples(node.a, (int64_t{10} * node.b + (c - '0')) % node.a);

    limit_.spend(8);
    const uint64_t key = static_cast<uint64_t>(language) << 32 | c;
    if (const auto known = derivatives_.find(key); known != derivatives_.end()) return known->second;
    std::vector<Language> parts;
    for (Language part : node.parts) parts.push_back(derivative(part, c));
    Language& result = derivatives_[key];
    switch (node.kind) {
        case kThen: return result = either({then(parts[0], node.parts[1]), parts[1]});
        case kRepeat: {
            const int max = node.b == Regex::kUnbounded ? node.b : node.b - 1;
            return result = then(parts[0], repeat(node.parts[0], std::max(node.a - 1, 0), max));
        }
        case kNot: return result = other_than(parts[0]);
        default: return result = combine(node.kind, std::move(parts));
    }
}

bool Languages::holds(Language language, std::u32string_view text) {
    for (char32_t c : text) language = derivative(language, c);
    return nodes_[language]->nullable;
}

// The numbers of the sets that a first character is tested against.
const std::vector<int>& Languages::first_sets(Language language) {
    if (const auto known = first_sets_.find(language); known != first_sets_.end()) return known->second;
    const Node& node = *nodes_[language];
    std::vector<int> sets;
    if (node.kind == kChars) sets.push_back(node.a);
    for (char32_t digit = '0'; node.kind == kMultiples && digit <= '9'; digit++)
        sets.push_back(set_number({digit, digit}));
    for (Language part : node.parts) {
        const std::vector<int>& own = first_sets(part);
        sets.insert(sets.end(), own.begin(), own.end());
        if (node.kind == kThen && !nodes_[part]->nullable) break;
    }
    limit_.spend(8 + sets.size());
    sort_and_deduplicate(sets);
    return first_sets_[language] = std::move(sets);
}

// Parts the characters so that those of a class have the same derivative.
const std::vector<CharSet>& Languages::classes(Language language) {
    const std::vector<int>& sets = first_sets(language);
    const auto [known, is_new] = classes_.try_emplace(sets);
    if (!is_new) return known->second;
    std::vector<CharSet>& classes = known->second = {CharSet::any()};
    for (int set : sets) {
        const CharSet &inside = *sets_[set], outside = ~inside;
        for (size_t i = 0, count = classes.size(); i < count; i++) {
            limit_.spend(16 + 2 * (classes[i].ranges().size() + inside.ranges().size()));
            const CharSet within = classes[i] & inside;
            if (within.ranges().empty() || within == classes[i]) continue;
            classes.push_back(classes[i] & outside);
            classes[i] = within;
        }
    }
    return classes;
}

Dfa Languages::dfa(Language language) {
    std::vector<Language> states = {language};
    std::unordered_map<Language, int> numbers = {{language, 0}};
    Dfa dfa;
    while (dfa.size() < states.size()) {
        require(states.size() <= kMaxStates, "its automaton has more than ", kMaxStates, " states");
        const Language state = states[dfa.size()];
        dfa.push_back({nodes_[state]->nullable});
        for (const CharSet& chars : classes(state)) {
            const Language next = derivative(state, chars.ranges()[0].first);
            if (next == kNothing) continue;
            const auto [target, is_new] = numbers.try_emplace(next, states.size());
            if (is_new) states.push_back(next);
            CharSet& edge = dfa.back().edges[target->second];
            edge = edge | chars;
            limit_.spend(16 + edge.ranges().size());
        }
    }
    return without_dead_ends(dfa);
}

}  // namespace pydflash
