#include "kernels/cpu/top_k.h"

#include <algorithm>
#include <bit>

#include "kernels/cpu/rows.h"

namespace pydflash {

void Best::offer(Key key) {
    if (key <= keys.back()) return;
    const auto place = std::upper_bound(keys.begin(), keys.end(), key, std::greater<>());
    std::move_backward(place, keys.end() - 1, keys.end());
    *place = key;
}

void Best::merge(const Best& other) {
    for (Key key : other.keys) offer(key);
    sum.add(other.sum);
}

void Best::reduce(const TopK& args, int row, float* logits, int first, int count) {
    float other[kTile];
    if (args.base.data) {
        best_kernels().widen(args.base.row(row) + first * ggml_type_size(args.base.type), args.base.type,
                             count, other);
        for (int i = 0; i < count; i++) logits[i] += other[i];
    }
    for (int i = 0; i < count; i++) logits[i] *= args.transform.multiplier;
    std::fill(logits + count, logits + kTile, -INFINITY);

    const float* capped = logits;
    if (args.transform.cap > 0 && (args.log_sums || args.cache.data || args.sampling.temperatures)) {
        for (int i = 0; i < kTile; i++) other[i] = i < count ? args.transform.capped(logits[i]) : -INFINITY;
        capped = other;
    }
    if (const int slot = args.cache.data ? args.sampling.slot(row) : -1; slot >= 0) {
        write_floats(capped, count, args.cache.type,
                     args.cache.row(slot) + first * ggml_type_size(args.cache.type));
    }
    if (args.log_sums) best_kernels().add_exponentials(capped, 1 / args.temperature, &sum.max, &sum.sum);
    if (args.sampling.temperatures) {
        const Draw draw = args.sampling.draw(row);
        for (int i = 0; i < count; i++) logits[i] = draw.rank(capped[i], args.id_map(first + i));
    }
    // Tokens come in rising order, so one that ties with the threshold loses.
    uint64_t passing = keys.back() ? best_kernels().above(logits, key_value(keys.back())) : ~0ull;
    for (passing &= ~0ull >> (kTile - count); passing; passing &= passing - 1) {
        const int i = std::countr_zero(passing);
        offer(make_key(logits[i], first + i));
    }
}

Scored score_token(const TopK& args, int row, int token, float product) {
    float base = 0;
    if (args.base.data)
        read_floats(args.base.row(row) + token * ggml_type_size(args.base.type), args.base.type, 1, &base);
    const float scaled = (product + base) * args.transform.multiplier, logit = args.transform.capped(scaled);
    const float rank =
        args.sampling.temperatures ? args.sampling.draw(row).rank(logit, args.id_map(token)) : scaled;
    return {logit, make_key(rank, token)};
}

void Best::write(const TopK& args, int row) const {
    for (int i = 0; i < args.k; i++) {
        args.ids.set(row * args.k + i, args.final_id(row, keys[i]));
        if (args.values) args.values[row * args.k + i] = args.final_value(keys[i]);
    }
    if (args.log_sums) args.log_sums[row] = sum.log();
}

}  // namespace pydflash
