#include "text/splitter.h"

#include <optional>

#include "core/checks.h"

namespace pydflash {
namespace {

constexpr int kMatch = 0;

// Whether a regex can match without reading a character.
bool nullable(const Regex& regex) {
    switch (regex.kind) {
        case Regex::kChars: return false;
        case Regex::kSequence: return std::ranges::all_of(regex.parts, nullable);
        case Regex::kChoice: return std::ranges::any_of(regex.parts, nullable);
        case Regex::kRepeat: return regex.min == 0 || nullable(regex.parts[0]);
        default: return true;
    }
}

bool reads_characters(const Regex& regex) {
    if (regex.kind == Regex::kLookahead || regex.kind == Regex::kNegativeLookahead) return false;
    return regex.kind == Regex::kChars || std::ranges::any_of(regex.parts, reads_characters);
}

}  // namespace

// Backtracking that remembers how each choice ended at each position, and so never repeats one.
class RegexSplitter::Search {
public:
    explicit Search(const RegexSplitter& splitter) : splitter_(splitter) {}

    void reset(std::u32string_view text) {
        text_ = text;
        failed_.assign((text.size() + 1) * splitter_.choices_, false);
        held_.assign(failed_.size(), false);
    }

    // Where the match from `at` ends. It recurses only into a lookahead, whose end does not matter.
    std::optional<size_t> match(int step, size_t at, bool in_lookahead) {
        const size_t base = choices_.size();
        while (step != kMatch) {
            const Instruction& instruction = splitter_.program_[step];
            bool passes = true;
            switch (instruction.kind) {
                case Regex::kChars:
                    passes = at < text_.size() && instruction.chars.contains(text_[at++]);
                    break;
                case Regex::kStart: passes = at == 0; break;
                case Regex::kEnd: passes = at == text_.size(); break;
                case Regex::kLookahead: passes = match(instruction.other, at, true).has_value(); break;
                case Regex::kNegativeLookahead: passes = !match(instruction.other, at, true); break;
                default:
                    if (held_[slot(step, at)]) {
                        step = kMatch;
                        continue;
                    }
                    passes = !failed_[slot(step, at)];
                    if (passes) choices_.push_back({static_cast<uint32_t>(at), static_cast<uint16_t>(step)});
            }
            step = instruction.next;
            if (passes) continue;

            for (; choices_.size() > base && choices_.back().tried_other; choices_.pop_back())
                failed_[slot(choices_.back().step, choices_.back().at)] = true;
            if (choices_.size() == base) return {};
            choices_.back().tried_other = true;
            step = splitter_.program_[choices_.back().step].other;
            at = choices_.back().at;
        }
        for (size_t i = base; in_lookahead && i < choices_.size(); i++)
            held_[slot(choices_[i].step, choices_[i].at)] = true;
        choices_.resize(base);
        return at;
    }

private:
    struct Choice {
        uint32_t at;
        uint16_t step;
        bool tried_other = false;
    };

    size_t slot(int step, size_t at) const { return at * splitter_.choices_ + splitter_.program_[step].memo; }

    const RegexSplitter& splitter_;
    std::u32string_view text_;
    std::vector<bool> failed_, held_;  // by slot; only the choices of a lookahead are ever marked as held
    std::vector<Choice> choices_;      // that are still open
};

RegexSplitter::RegexSplitter(const Regex& regex) : program_(1) {
    require<std::logic_error>(!nullable(regex) || !reads_characters(regex),
                              "a pre-tokenizer's matches must all be empty, or none");
    start_ = compile(regex, kMatch);
}

int RegexSplitter::add(Instruction instruction) {
    require<std::logic_error>(program_.size() < UINT16_MAX, "a pre-tokenizer's expression is too large");
    if (instruction.kind == Regex::kChoice) instruction.memo = choices_++;
    program_.push_back(std::move(instruction));
    return program_.size() - 1;
}

// Returns the first instruction of a program that matches `regex`, and then goes to `next`.
int RegexSplitter::compile(const Regex& regex, int next) {
    switch (regex.kind) {
        case Regex::kSequence:
            for (auto part = regex.parts.rbegin(); part != regex.parts.rend(); part++)
                next = compile(*part, next);
            return next;
        case Regex::kChoice: {
            int first = compile(regex.parts.back(), next);
            for (auto part = regex.parts.rbegin() + 1; part != regex.parts.rend(); part++)
                first = add({Regex::kChoice, compile(*part, next), first});
            return first;
        }
        case Regex::kRepeat: {
            const Regex& item = regex.parts[0];
            require<std::logic_error>(!regex.lazy && !nullable(item),
                                      "a pre-tokenizer's repetitions must be greedy, and read something");
            int first = next;
            if (regex.max == Regex::kUnbounded) {
                first = add({Regex::kChoice, 0, next});
                const int body = compile(item, first);
                program_[first].next = body;
            } else {
                for (int i = regex.min; i < regex.max; i++)
                    first = add({Regex::kChoice, compile(item, first), next});
            }
            for (int i = 0; i < regex.min; i++) first = compile(item, first);
            return first;
        }
        case Regex::kLookahead:
        case Regex::kNegativeLookahead: return add({regex.kind, next, compile(regex.parts[0], kMatch)});
        default: return add({regex.kind, next, 0, 0, regex.chars});
    }
}

std::vector<size_t> RegexSplitter::split(std::u32string_view text, std::span<const size_t> pieces) const {
    std::vector<size_t> lengths;
    Search search(*this);
    for (size_t size : pieces) {
        search.reset(text.substr(0, size));
        text.remove_prefix(size);
        size_t done = 0;
        for (size_t at = 0; at <= size; at = std::max(at + 1, done)) {
            const std::optional<size_t> end = search.match(start_, at, false);
            if (!end) continue;
            if (at > done) lengths.push_back(at - done);
            lengths.push_back(*end - at);
            done = *end;
        }
        if (done < size) lengths.push_back(size - done);
    }
    return lengths;
}

}  // namespace pydflash
