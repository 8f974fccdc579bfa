// Converts a matrix on the host to another weight type.
#include <algorithm>
#include <atomic>
#include <cmath>

#include "core/checks.h"
#include "core/threads.h"
#include "kernels/cpu/rows.h"

namespace pydflash {

Array convert(const Array& matrix, ggml_type type) {
    expect(matrix, "the matrix", Elements::kWeights, {kAny, kAny});
    require(matrix.gpu == Array::kHost, "only a matrix on the host can be converted");
    require(is_weight_type(type) && !ggml_quantize_requires_imatrix(type) && type != GGML_TYPE_IQ1_M,
            "cannot quantise to ", type_name(type), ", which needs an importance matrix");
    const int64_t rows = matrix.shape[0], cols = matrix.shape[1];
    require(cols % ggml_blck_size(type) == 0, type_name(type), " needs rows of a multiple of ",
            ggml_blck_size(type), " weights, not ", cols);

    Array out(nullptr, type, matrix.shape);
    const Memory memory = allocate_host(out.bytes());
    out.data = memory.get();
    out.owner = memory;
    if (out.size() == 0) return out;
    ggml_quantize_init(type);
    std::atomic<bool> finite = true;
    parallel_ranges(rows, default_threads(), [&](int64_t first, int64_t end, int) {
        std::vector<float> row(cols);
        for (int64_t i = first; i < end; i++) {
            read_floats(matrix.as<uint8_t>() + i * matrix.strides[0], matrix.type, cols, row.data());
            if (ggml_is_quantized(type) &&
                !std::ranges::all_of(row, [](float x) { return std::isfinite(x); })) {
                finite = false;
            } else {
                ggml_quantize_chunk(type, row.data(), out.as<uint8_t>() + i * out.strides[0], 0, 1, cols,
                                    nullptr);
            }
        }
    });
    require(finite, "weights with NaN or infinity cannot be quantised to ", type_name(type));
    return out;
}

}  // namespace pydflash
