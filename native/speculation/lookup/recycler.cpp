#include "speculation/lookup/recycler.h"

#include <sys/mman.h>

#include <algorithm>

namespace pydflash {
namespace {

constexpr size_t kEntries = 1 << 16;  // for each length of context: 4 MiB
constexpr size_t kTableBytes = Recycler::kOrders * kEntries * sizeof(Recycler::Entry);
constexpr int kMaxRows = 3;        // that an entry counts, so that it keeps following the text
constexpr float kSharpness = 1.5;  // a pick favours the best token more than the softmax does
constexpr float kRankShare = 0.2;  // goes by rank, so that a sure row's runners-up are not rounded away
constexpr int kRejectedOrders = 2,
              kRejectedTokens = 4;  // more of a rejected row takes time and brings nothing

size_t place(int order, uint64_t hash) {
    return order * kEntries + (hash & (kEntries - 1));
}

// The mean of an entry and a row, of which the likeliest tokens stay.
void blend(Recycler::Entry& entry, std::span<const Key> best, const float* shares) {
    constexpr int kTokens = Recycler::kTokens;
    const float part = 1.0f / (entry.rows + 1);
    entry.rows = std::min(entry.rows + 1, kMaxRows);
    for (uint16_t& share : entry.shares) share *= 1 - part;
    for (size_t i = 0; i < best.size(); i++) {
        const int32_t token = key_id(best[i]);
        int slot = std::ranges::find(entry.tokens, token) - entry.tokens.begin();
        const uint16_t share = shares[i] * part + (slot < kTokens ? entry.shares[slot] : 0);
        if (slot == kTokens && share <= entry.shares[--slot]) continue;
        for (; slot > 0 && entry.shares[slot - 1] < share; slot--)
            entry.tokens[slot] = entry.tokens[slot - 1], entry.shares[slot] = entry.shares[slot - 1];
        entry.tokens[slot] = token, entry.shares[slot] = share;
    }
}

}  // namespace

// The table has pages of its own, whose zeros are empty entries. In the heap, small allocations split the
// holes that freed tables leave, and the process grows with each new cache_salt.
Recycler::Recycler() {
    void* pages = mmap(nullptr, kTableBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    entries_.reset(static_cast<Entry*>(pages));
}

void Recycler::Unmap::operator()(Entry* entries) const {
    munmap(entries, kTableBytes);
}

std::array<const Recycler::Entry*, Recycler::kOrders> Recycler::recall(const Recent& recent) const {
    const auto hashes = ngram_hashes<kOrders>(recent);
    std::array<const Entry*, kOrders> found;
    for (int order = 0; order < kOrders; order++) {
        const Entry& entry = entries_[place(order, hashes[order])];
        found[order] = entry.check == hashes[order] >> 32 && entry.rows ? &entry : nullptr;
    }
    return found;
}

void Recycler::remember(const Recent& recent, std::span<const Key> best, bool in_text) {
    const auto hashes = ngram_hashes<kOrders>(recent);
    const int orders = in_text ? kOrders : kRejectedOrders;
    for (int order = 0; order < orders; order++) __builtin_prefetch(&entries_[place(order, hashes[order])]);

    best = best.first(std::min<size_t>(best.size(), in_text ? kTokens : kRejectedTokens));
    float shares[kTokens], sum = 0;
    for (size_t i = 0; i < best.size(); i++)
        sum += shares[i] = std::exp(kSharpness * (bounded(key_value(best[i])) - bounded(key_value(best[0]))));
    for (size_t i = 0; i < best.size(); i++)
        shares[i] = 65535 * ((1 - kRankShare) * shares[i] / sum + kRankShare / ((i + 1) * (i + 2)));

    for (int order = 0; order < orders; order++) {
        Entry& entry = entries_[place(order, hashes[order])];
        if (const uint32_t check = hashes[order] >> 32; entry.check != check || !entry.rows) {
            // Another context holds the place, until it has been wanted by others more than by its own.
            if (--entry.rows > 0) continue;
            entry = {.check = check};
            entry.tokens.fill(-1);
        }
        blend(entry, best, shares);
    }
}

}  // namespace pydflash
