// Multiplies weights that lie in host memory on a GPU, with the bits of the CPU's kernels. So a round can use
// the CPU, which is nearer to those weights, and a prompt the GPU, which is quicker at many rows.
//
// The CPU decodes each weight type to bytes and scales, so the GPU has one kernel for all. The arithmetic is
// that of cpu/isa/run_product.h: exact integer sums over a run of 32 columns, and float operations in a fixed
// order.
#pragma once

#include <cmath>

#include "kernels/ops.h"

namespace pydflash {

constexpr int kRunColumns = 32;

// Some rows of a matrix, decoded. Tiles of 16 rows follow each other, and each has all its runs in order. A
// run holds 8 words of signed bytes, then a scale for each group of columns, and then a minimum for each
// group, if the type has those. Each of these comes for the 16 rows side by side.
struct DecodedRows {
    static constexpr int kTileRows = 16;

    const uint32_t* data;
    int rows, runs;
    int groups;  // in a run: 1 or 2
    bool has_minimums;

    PYDFLASH_INLINE int run_words() const { return kTileRows * (8 + groups * (1 + has_minimums)); }
    PYDFLASH_INLINE int tiles() const { return (rows + kTileRows - 1) / kTileRows; }
    PYDFLASH_INLINE size_t bytes() const { return sizeof(uint32_t) * tiles() * runs * run_words(); }

    // Where a row's first run starts. Its item i is at [i * kTileRows].
    PYDFLASH_INLINE const uint32_t* row(int index) const {
        return data + static_cast<size_t>(index / kTileRows) * runs * run_words() + index % kTileRows;
    }
};

// One run of an input, rounded as the CPU's round_to_bytes() does it.
struct alignas(16) RunSums {
    float scale, sum, half_sums[2];
};

// Operations that the compiler must not fuse with others.
namespace unfused {
#ifdef __CUDA_ARCH__
PYDFLASH_INLINE float product(float a, float b) {
    return __fmul_rn(a, b);
}
PYDFLASH_INLINE float sum(float a, float b) {
    return __fadd_rn(a, b);
}
#else
PYDFLASH_INLINE float product(float a, float b) {
    return a * b;
}
PYDFLASH_INLINE float sum(float a, float b) {
    return a + b;
}
#endif
}  // namespace unfused

PYDFLASH_INLINE RunSums round_run(const float* values, uint32_t (&words)[8]) {
    constexpr float kRounder = 12582912;  // adding it leaves the nearest integer
    float largest = 0, halves[2] = {};
    for (int i = 0; i < kRunColumns; i++) largest = fmaxf(largest, fabsf(values[i]));
    float scale = largest / 127;
    const float inverse = scale > 1e-37f ? 1 / scale : 0;
    for (int i = 0; i < kRunColumns; i++) {
        const float rounded =
            unfused::sum(unfused::sum(unfused::product(values[i], inverse), kRounder), -kRounder);
        const uint32_t byte = rounded == rounded ? static_cast<int>(rounded) & 255 : 0;
        words[i / 4] = (i % 4 ? words[i / 4] : 0) | byte << i % 4 * 8;
        halves[i / 16] += rounded;
    }
    if (const float both = halves[0] + halves[1]; both != both) {  // NaN must not get lost.
        scale = both;
        halves[0] = halves[1] = 0;
    }
    return {scale, scale * (halves[0] + halves[1]), {scale * halves[0], scale * halves[1]}};
}

// Adds one run to an output. `sums` are the integer sums of its groups.
template <int kGroups, bool kMinimums>
PYDFLASH_INLINE float add_run(float total, const int* sums, const float* scales, const float* minimums,
                              const RunSums& input) {
    float scaled = unfused::product(sums[0], scales[0]);
    if (kGroups == 2) scaled = fmaf(sums[kGroups - 1], scales[kGroups - 1], scaled);
    for (int group = 0; group < kGroups && kMinimums; group++)
        total = fmaf(minimums[group], kGroups == 1 ? input.sum : input.half_sums[group], total);
    return fmaf(scaled, input.scale, total);
}

// Calls work.template operator()<kGroups, kMinimums>().
template <class Work>
void with_coding(const DecodedRows& rows, Work work) {
    if (rows.groups == 1)
        return rows.has_minimums ? work.template operator()<1, true>() : work.template operator()<1, false>();
    return rows.has_minimums ? work.template operator()<2, true>() : work.template operator()<2, false>();
}

// Its work takes its place among the executor's. The host may decode further rows meanwhile.
class WeightStream {
public:
    struct Sizes {
        size_t buffer_bytes;  // of decoded rows
        int inputs, cols;     // the most

        // On a GPU: two buffers, and the rounded inputs.
        size_t device_bytes() const { return 2 * buffer_bytes + rounded_bytes(); }
        size_t rounded_bytes() const {
            return size_t{GGML_PAD(inputs + 0u, 8)} * (cols / kRunColumns) * (kRunColumns + sizeof(RunSums));
        }
    };

    virtual ~WeightStream() = default;

    // The first `inputs` rows of `x`, on the device, are those that multiply() uses.
    virtual void set_inputs(const View& x, int inputs, int cols) = 0;

    // Host memory to decode into. It may wait for an earlier copy.
    virtual uint32_t* next_buffer() = 0;

    // `rows` lie in that buffer. Input i times row r goes to out[i * out_stride + r], on the device.
    virtual void multiply(const DecodedRows& rows, float* out, int64_t out_stride) = 0;
};

}  // namespace pydflash
