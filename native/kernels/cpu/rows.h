// Host memory, and rows of any type as floats.
#pragma once

#include <cstdlib>
#include <cstring>
#include <string>

#include "kernels/kernels.h"
#include "pydflash/error.h"

namespace pydflash {

inline Memory allocate_host(size_t bytes) {
    void* memory = std::aligned_alloc(64, bytes / 64 * 64 + 64);
    if (!memory) throw OutOfMemory("could not allocate " + std::to_string(bytes >> 20) + " MiB on the host");
    return {memory, std::free};
}

inline void read_floats(const void* row, ggml_type type, int64_t count, float* out) {
    if (type == GGML_TYPE_F32) {
        std::memcpy(out, row, count * sizeof(float));
    } else {
        ggml_get_type_traits(type)->to_float(row, out, count);
    }
}

inline void write_floats(const float* values, int64_t count, ggml_type type, void* row) {
    if (type == GGML_TYPE_F32) {
        std::memcpy(row, values, count * sizeof(float));
    } else {
        ggml_get_type_traits(type)->from_float_ref(values, row, count);
    }
}

}  // namespace pydflash
