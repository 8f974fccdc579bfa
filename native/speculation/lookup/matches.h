// Earlier places in a text that end as it does now. What followed there is a guess at what follows here.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace pydflash {

struct Match {
    int32_t next;      // the position of the token that followed
    int32_t distance;  // from there to the token that it predicts
    int32_t length;    // how many tokens agree
    bool resumes;      // it lies just where a long match broke off, as after an edit
};

// The last tokens, the newest first; -1 before the text's start.
using Recent = std::array<int32_t, 8>;

inline Recent followed_by(const Recent& old, int32_t token) {
    return {token, old[0], old[1], old[2], old[3], old[4], old[5], old[6]};
}

// The end of a text, or of a path of drafted tokens after it.
struct TextEnd {
    static constexpr int kMatches = 6;

    Recent recent;
    std::array<Match, kMatches> found;  // the longest first
    int count = 0;
    int length = 0;     // of the text and the path
    int left_off = -1;  // where the last long match broke off; -1: none did lately
    int since = 0;      // tokens since then

    std::span<const Match> matches() const { return {found.data(), static_cast<size_t>(count)}; }
    int longest() const { return count ? found[0].length : 0; }
};

// A hash table of a text's n-grams finds short matches, and each is then followed for as long as it holds. So
// a token takes constant time, however long the text and the matches are.
class MatchIndex {
public:
    // The text will grow to at most `limit` tokens.
    MatchIndex(std::span<const int32_t> prompt, int limit);

    void append(int32_t token);

    const TextEnd& end() const { return end_; }

    // Without `searching`, it only follows the matches that it has.
    TextEnd after(const TextEnd& end, int32_t token, bool searching = true) const;

    int32_t predicted(const Match& match) const { return text_[match.next]; }
    bool in_prompt(const Match& match) const { return match.next < prompt_length_; }

private:
    // The newest positions first. An entry has 8 bits of its n-gram's hash above the position; 0 is empty.
    using Bucket = std::array<uint32_t, 4>;

    void index(int32_t token);
    void follow(const TextEnd& before, TextEnd& end) const;
    void resume(TextEnd& end) const;
    void search(TextEnd& end) const;
    int agreement(const TextEnd& end, int next) const;

    std::vector<int32_t> text_;
    const int prompt_length_;
    std::vector<Bucket> buckets_;
    TextEnd end_;
};

// The hashes of the last 1, 2, ... tokens.
template <int N>
std::array<uint64_t, N> ngram_hashes(const Recent& recent) {
    std::array<uint64_t, N> hashes;
    uint64_t hash = 0;
    for (int i = 0; i < N; i++) {
        hash = (hash + static_cast<uint32_t>(recent[i]) + 2) * 0x9e3779b97f4a7c15;
        hashes[i] = hash ^= hash >> 32;
    }
    return hashes;
}

}  // namespace pydflash
