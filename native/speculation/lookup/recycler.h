// Token Recycling: the target's best tokens in earlier rows, remembered by the tokens that led to each row.
#pragma once

#include <memory>

#include "kernels/scoring.h"
#include "speculation/lookup/common_tokens.h"
#include "speculation/lookup/matches.h"

namespace pydflash {

class Recycler {
public:
    static constexpr int kOrders = 3;  // contexts of 1, 2 and 3 tokens
    static constexpr int kTokens = 8;  // kept of a row, and for a context

    struct alignas(64) Entry {
        std::array<int32_t, kTokens> tokens;   // the likeliest first
        std::array<uint16_t, kTokens> shares;  // their mean probabilities, in 65,536ths; 0: no token
        uint32_t check;                        // of the context's hash
        int rows;                              // that it sums up; 0: it is empty
    };

    Recycler();

    // By the length of the context; null where it is not known.
    std::array<const Entry*, kOrders> recall(const Recent& recent) const;

    // Takes in a row's best logits. Less is kept of a rejected draft's row than of one `in_text`.
    void remember(const Recent& recent, std::span<const Key> best, bool in_text);

    CommonTokens common;  // which stand in for the context of no tokens

private:
    struct Unmap {
        void operator()(Entry* entries) const;
    };

    std::unique_ptr<Entry[], Unmap> entries_;
};

}  // namespace pydflash
