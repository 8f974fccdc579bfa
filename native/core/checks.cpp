#include "core/checks.h"

namespace pydflash {
namespace {

std::pair<bool, const char*> admits(Elements elements, ggml_type type) {
    const bool floats = type == GGML_TYPE_F32 || type == GGML_TYPE_F16 || type == GGML_TYPE_BF16;
    switch (elements) {
        case Elements::kFloats: return {floats, "float32, float16 or bfloat16"};
        case Elements::kFloat32: return {type == GGML_TYPE_F32, "float32"};
        case Elements::kIntegers: return {type == GGML_TYPE_I32 || type == GGML_TYPE_I64, "int32 or int64"};
        case Elements::kInt32: return {type == GGML_TYPE_I32, "int32"};
        case Elements::kInt64: return {type == GGML_TYPE_I64, "int64"};
        case Elements::kBytes: return {type == GGML_TYPE_I8, "bool or uint8"};
        default: return {is_weight_type(type), "floats or quantised weights"};
    }
}

}  // namespace

bool is_weight_type(ggml_type type) {
    return type == GGML_TYPE_F32 ||
           (type >= 0 && type < GGML_TYPE_COUNT && ggml_get_type_traits(type)->to_float);
}

std::string describe(const std::vector<int64_t>& shape) {
    std::string text;
    for (int64_t size : shape)
        text += (text.empty() ? "" : ", ") + (size == kAny ? "any" : std::to_string(size));
    return "[" + text + "]";
}

void expect(const Array& array, std::string_view name, Elements elements, const std::vector<int64_t>& shape) {
    require(static_cast<bool>(array), name, " is needed");
    if (const auto [admitted, wanted] = admits(elements, array.type); !admitted) {
        throw TypeError(concat(name, " must hold ", wanted, ", not ", type_name(array.type)));
    }
    bool fits = array.shape.size() == shape.size();
    for (size_t i = 0; fits && i < shape.size(); i++) fits = shape[i] == kAny || shape[i] == array.shape[i];
    if (!fits) {
        throw std::invalid_argument(
            concat(name, " has shape ", describe(array.shape), "; expected ", describe(shape)));
    }

    // Kernels need aligned elements, no negative strides, and no gaps along the last axis.
    const bool quantized = ggml_is_quantized(array.type);
    const int64_t item = quantized ? 2 : ggml_type_size(array.type);
    bool readable = reinterpret_cast<uintptr_t>(array.data) % item == 0;
    for (size_t i = 0; i < shape.size(); i++) {
        require(array.shape[i] <= INT32_MAX / 2, name, " is too large: an axis has ", array.shape[i],
                " elements");
        if (array.shape[i] <= 1 || quantized) continue;
        readable &= array.strides[i] >= 0 && array.strides[i] % item == 0;
        readable &= i + 1 < shape.size() || array.strides[i] == item;
    }
    require(readable || array.size() == 0, name,
            " has a layout that cannot be read in place; make it contiguous");
}

void expect_contiguous(const Array& array, std::string_view name, Elements elements,
                       const std::vector<int64_t>& shape) {
    expect(array, name, elements, shape);
    require(array.is_contiguous(), name, " must be contiguous");
}

}  // namespace pydflash
