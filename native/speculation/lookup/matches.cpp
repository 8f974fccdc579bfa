#include "speculation/lookup/matches.h"

#include <algorithm>
#include <bit>

namespace pydflash {
namespace {

constexpr int kOrders[] = {6, 3, 2, 1};  // the lengths of the n-grams that are indexed
constexpr int kMaxBuckets = 1 << 19;     // 8 MiB; past that, new n-grams push old ones out sooner
constexpr uint32_t kPositionBits = 0xffffff;

constexpr int kLongMatch = 8;      // after one of these breaks, the text often returns to it
constexpr int kResumeWindow = 16;  // how many of its tokens the text may skip
constexpr int kResumePatience = 48;
constexpr int kSureMatch = 24;  // beside one of these, no others are looked for
constexpr int kWarmUp = 32;     // the prompt's last tokens, over which matches are followed

uint32_t tag(uint64_t hash) {
    return (hash >> 56 | 1) << 24;
}

bool has_match(const TextEnd& end, int next) {
    return std::ranges::find(end.matches(), next, &Match::next) != end.matches().end();
}

// Keeps the longest, with a little more credit for one that resumes. Among equals, the first stays ahead.
void add_match(TextEnd& end, const Match& match) {
    const auto merit = [](const Match& own) { return own.length + 2 * own.resumes; };
    if (end.count == TextEnd::kMatches && merit(match) <= merit(end.found.back())) return;
    end.count = std::min(end.count + 1, TextEnd::kMatches);
    int place = end.count - 1;
    for (; place > 0 && merit(end.found[place - 1]) < merit(match); place--)
        end.found[place] = end.found[place - 1];
    end.found[place] = match;
}

}  // namespace

MatchIndex::MatchIndex(std::span<const int32_t> prompt, int limit)
    : prompt_length_(prompt.size()),
      buckets_(std::min<size_t>(2 * std::bit_ceil<size_t>(limit), kMaxBuckets)) {
    text_.reserve(limit);
    end_.recent.fill(-1);
    const size_t early = prompt.size() - std::min<size_t>(prompt.size(), kWarmUp);
    for (int32_t token : prompt.first(early))
        index(token), end_.recent = followed_by(end_.recent, token), end_.length++;
    for (int32_t token : prompt.subspan(early)) append(token);
}

void MatchIndex::append(int32_t token) {
    index(token);
    end_ = after(end_, token);
}

// Notes that `token` follows the n-grams that the text ends in.
void MatchIndex::index(int32_t token) {
    const auto hashes = ngram_hashes<kOrders[0]>(end_.recent);
    for (int order : kOrders) {
        if (order > std::ssize(text_)) continue;
        Bucket& bucket = buckets_[hashes[order - 1] & (buckets_.size() - 1)];
        bucket = {tag(hashes[order - 1]) | static_cast<uint32_t>(text_.size()), bucket[0], bucket[1],
                  bucket[2]};
    }
    text_.push_back(token);
}

TextEnd MatchIndex::after(const TextEnd& before, int32_t token, bool searching) const {
    TextEnd end = before;
    end.recent = followed_by(before.recent, token);
    end.count = 0, end.length++, end.since++;
    follow(before, end);
    if (end.longest() >= kLongMatch || end.since > kResumePatience) end.left_off = -1;
    if (before.longest() >= kLongMatch && end.longest() < kLongMatch)
        end.left_off = before.found[0].next, end.since = 1;
    if (searching && end.left_off >= 0) resume(end);
    if (searching && end.longest() < kSureMatch) search(end);
    return end;
}

// The matches that predicted the newest token grow by it.
void MatchIndex::follow(const TextEnd& before, TextEnd& end) const {
    for (Match match : before.matches()) {
        if (predicted(match) != end.recent[0]) continue;
        // A drafted path can lead a match to the text's end. Then the text repeats, with that period.
        if (++match.next == std::ssize(text_)) match.next -= match.distance;
        match.length++;
        if (match.next >= 0 && !has_match(end, match.next)) add_match(end, match);
    }
}

// The tokens since a long match broke were inserted, or took the place of a few of its own.
void MatchIndex::resume(TextEnd& end) const {
    const int last = std::min<int>(end.left_off + kResumeWindow, text_.size() - 1);
    for (int next = end.left_off; next <= last; next++) {
        const int length = agreement(end, next);
        if ((length || next <= end.left_off + (end.since == 1)) && !has_match(end, next))
            add_match(end, {next, end.length - next, length, true});
    }
}

void MatchIndex::search(TextEnd& end) const {
    const auto hashes = ngram_hashes<kOrders[0]>(end.recent);
    for (int order : kOrders) __builtin_prefetch(&buckets_[hashes[order - 1] & (buckets_.size() - 1)]);
    for (int order : kOrders) {
        if (end.count == TextEnd::kMatches && end.found.back().length >= order) break;
        for (uint32_t entry : buckets_[hashes[order - 1] & (buckets_.size() - 1)]) {
            const int next = entry & kPositionBits;
            if ((entry & ~kPositionBits) != tag(hashes[order - 1]) || has_match(end, next)) continue;
            if (const int length = agreement(end, next))
                add_match(end, {next, end.length - next, length, false});
        }
    }
}

// How many of the recent tokens also stand before position `next`.
int MatchIndex::agreement(const TextEnd& end, int next) const {
    int length = 0;
    while (length < std::min<int>(next, end.recent.size()) && text_[next - 1 - length] == end.recent[length])
        length++;
    return length;
}

}  // namespace pydflash
