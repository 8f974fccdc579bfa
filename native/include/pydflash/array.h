// The arrays that the library takes and gives.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

namespace pydflash {

// A view of memory on the host or on a GPU, slowest axis first. A default Array stands for "not given".
struct Array {
    static constexpr int kHost = -1;

    void* data = nullptr;
    ggml_type type = GGML_TYPE_F32;  // GGML_TYPE_I8 for booleans and bytes
    std::vector<int64_t> shape;      // in elements, for quantised types too
    std::vector<int64_t> strides;    // in bytes
    int gpu = kHost;                 // the CUDA device

    // Whatever keeps the memory alive. Weights on a head's own device that have one are used in place, unless
    // they are transient: the caller may change them afterwards.
    std::shared_ptr<const void> owner;
    bool transient = false;
    ggml_tensor* tensor = nullptr;  // set when ggml can compute with the same bytes

    Array() = default;
    Array(const void* data, ggml_type type, std::vector<int64_t> shape, int gpu = kHost);  // contiguous

    template <class T>
    static Array of(const T* data, std::vector<int64_t> shape) {
        static_assert(std::is_same_v<T, float> || std::is_same_v<T, int32_t> || std::is_same_v<T, int64_t>);
        const ggml_type integer = sizeof(T) == 4 ? GGML_TYPE_I32 : GGML_TYPE_I64;
        return {data, std::is_same_v<T, float> ? GGML_TYPE_F32 : integer, std::move(shape)};
    }

    template <class T>
    T* as() const {
        return static_cast<T*>(data);
    }

    explicit operator bool() const { return !shape.empty(); }
    int64_t size() const;
    size_t bytes() const;
    bool is_contiguous() const;

    // Both leave an Array that was not given as it is. `at` drops the axis.
    Array slice(int axis, int64_t first, int64_t count) const;
    Array at(int axis, int64_t index) const;
};

// A weight type by its ggml name, in either case: "q6_k", "BF16".
ggml_type parse_type(const std::string& name);
std::string type_name(ggml_type type);

// A copy, in another type, of a matrix on the host.
Array convert(const Array& matrix, ggml_type type);

}  // namespace pydflash
