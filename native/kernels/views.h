// Views of memory that kernels read and write. None owns anything.
#pragma once

#include <ggml.h>

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define PYDFLASH_INLINE __host__ __device__ __forceinline__
#else
// Never emitted as a function, since the linker could give one instruction set's copy to another.
#define PYDFLASH_INLINE inline __attribute__((always_inline))
#endif

namespace pydflash {

// Weights in ggml's layout, a row after another.
struct Matrix {
    const void* data = nullptr;
    ggml_type type = GGML_TYPE_F32;
    int rows = 0;
    int cols = 0;
    size_t stride = 0;
    ggml_tensor* tensor = nullptr;  // set when ggml can compute with the same bytes

    PYDFLASH_INLINE const uint8_t* row(int64_t i) const {
        return static_cast<const uint8_t*>(data) + i * stride;
    }
};

// Rows of float32, float16 or bfloat16. They come in groups, so that every sequence can skip its anchor's
// row.
struct Rows {
    void* data = nullptr;
    ggml_type type = GGML_TYPE_F32;
    int count = 0;
    int cols = 0;
    int group = 1;
    size_t group_stride = 0;
    size_t stride = 0;  // inside a group

    PYDFLASH_INLINE uint8_t* row(unsigned i) const {
        const unsigned outer = group == 1 ? i : i / group;
        return static_cast<uint8_t*>(data) + outer * group_stride + (i - outer * group) * stride;
    }

    static Rows floats(float* data, int count, int cols) {
        return {data, GGML_TYPE_F32, count, cols, 1, cols * sizeof(float)};
    }
};

// 32-bit or 64-bit integers, `step` elements apart.
struct Ints {
    void* data = nullptr;
    bool wide = false;
    int64_t step = 1;

    PYDFLASH_INLINE explicit operator bool() const { return data != nullptr; }

    PYDFLASH_INLINE int64_t operator[](int64_t i) const {
        return wide ? static_cast<int64_t*>(data)[i * step] : static_cast<int32_t*>(data)[i * step];
    }

    PYDFLASH_INLINE void set(int64_t i, int64_t value) const {
        if (wide) {
            static_cast<int64_t*>(data)[i * step] = value;
        } else {
            static_cast<int32_t*>(data)[i * step] = static_cast<int32_t>(value);
        }
    }

    // Elements first, first + every, first + 2 * every, ...
    PYDFLASH_INLINE Ints slice(int64_t first, int64_t every = 1) const {
        if (!data) return {};
        return {static_cast<uint8_t*>(data) + first * step * (wide ? 8 : 4), wide, step * every};
    }
};

// The screen is a copy of the mean-centred head at 2.5 bits a weight: (code - 1.5) * scale.
constexpr ggml_type kScreenType = GGML_TYPE_COUNT;

struct ScreenBlock {
    static constexpr int kWeights = 64;

    ggml_fp16_t scales[2];  // one for 32 weights
    uint32_t codes[4];      // one for 16 weights

    // Even weights fill the low half of a word and odd ones the high half, so one mask takes out a pair.
    static constexpr int shift(int weight) { return weight % 16 / 2 * 2 + weight % 2 * 16; }
};

}  // namespace pydflash
