#include "pydflash/array.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "core/checks.h"
#include "core/threads.h"
#include "kernels/cpu/rows.h"

namespace pydflash {
namespace {

std::string lower(std::string text) {
    std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
    return text;
}

}  // namespace

Array::Array(const void* data, ggml_type type, std::vector<int64_t> sizes, int gpu)
    : data(const_cast<void*>(data)), type(type), shape(std::move(sizes)), strides(shape.size()), gpu(gpu) {
    int64_t stride = ggml_type_size(type);
    for (size_t i = shape.size(); i--;) {
        strides[i] = stride;
        stride *= i + 1 == shape.size() ? shape[i] / ggml_blck_size(type) : shape[i];
    }
}

int64_t Array::size() const {
    int64_t count = 1;
    for (int64_t size : shape) count *= size;
    return count;
}

size_t Array::bytes() const {
    return size() / ggml_blck_size(type) * ggml_type_size(type);
}

bool Array::is_contiguous() const {
    const Array packed(data, type, shape);
    for (size_t i = 0; i < shape.size(); i++) {
        if (shape[i] > 1 && strides[i] != packed.strides[i]) return size() == 0;
    }
    return true;
}

Array Array::slice(int axis, int64_t first, int64_t count) const {
    Array part = *this;
    if (!*this || (first == 0 && count == shape[axis])) return part;
    part.data = as<uint8_t>() + first * strides[axis];
    part.shape[axis] = count;
    if (first > 0 || axis > 0) part.tensor = nullptr;
    return part;
}

Array Array::at(int axis, int64_t index) const {
    Array part = slice(axis, index, 1);
    if (!*this) return part;
    part.shape.erase(part.shape.begin() + axis);
    part.strides.erase(part.strides.begin() + axis);
    return part;
}

std::string type_name(ggml_type type) {
    return type >= 0 && type < GGML_TYPE_COUNT && ggml_type_name(type) ? lower(ggml_type_name(type))
                                                                       : "unknown";
}

ggml_type parse_type(const std::string& name) {
    std::string known;
    for (int i = 0; i < GGML_TYPE_COUNT; i++) {
        const auto type = static_cast<ggml_type>(i);
        if (!is_weight_type(type)) continue;
        if (type_name(type) == lower(name)) return type;
        known += (known.empty() ? "" : ", ") + type_name(type);
    }
    throw std::invalid_argument(concat("'", name, "' is not a weight type; expected one of ", known));
}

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
