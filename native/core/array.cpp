#include "pydflash/array.h"

#include <algorithm>

#include "core/checks.h"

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

}  // namespace pydflash
