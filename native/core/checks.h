// Checks of arguments. Each throws an error that names the value and what was expected.
#pragma once

#include <sstream>

#include "pydflash/array.h"
#include "pydflash/error.h"

namespace pydflash {

// Our kernels cannot run this model. The message says why, and the model runs on ggml's.
struct Unsupported : std::runtime_error {
    using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
    std::ostringstream text;
    (text << ... << parts);
    return text.str();
}

template <class Error = std::invalid_argument, class... Parts>
void require(bool condition, const Parts&... message) {
    if (!condition) [[unlikely]] {
        throw Error(concat(message...));
    }
}

template <class Error = std::invalid_argument, class Name, class T>
T in_range(const Name& name, T value, std::type_identity_t<T> low, std::type_identity_t<T> high) {
    require<Error>(value >= low && value <= high, name, " must be from ", low, " to ", high, ", not ", value);
    return value;
}

enum class Elements { kFloats, kFloat32, kIntegers, kInt32, kInt64, kBytes, kWeights };

constexpr int64_t kAny = -1;

std::string describe(const std::vector<int64_t>& shape);

// Also requires a layout that kernels can read: aligned elements, and rows without gaps.
void expect(const Array& array, std::string_view name, Elements elements, const std::vector<int64_t>& shape);
void expect_contiguous(const Array& array, std::string_view name, Elements elements,
                       const std::vector<int64_t>& shape);

// Whether ggml can both decode a type and multiply by it.
bool is_weight_type(ggml_type type);

}  // namespace pydflash
