// DLPack in and out.
#include <algorithm>

#include "bindings/bindings.h"
#include "core/checks.h"

namespace pydflash {
namespace {

using DlpackArray = nb::ndarray<nb::ro>;
using Code = nb::dlpack::dtype_code;

constexpr nb::dlpack::dtype dtype(Code code, uint8_t bits) {
    return {static_cast<uint8_t>(code), bits, 1};
}

// NumPy cannot export bfloat16, so it comes as uint16.
const std::pair<nb::dlpack::dtype, ggml_type> kTypes[] = {
    {dtype(Code::Float, 32), GGML_TYPE_F32},   {dtype(Code::Float, 16), GGML_TYPE_F16},
    {dtype(Code::Bfloat, 16), GGML_TYPE_BF16}, {dtype(Code::Int, 32), GGML_TYPE_I32},
    {dtype(Code::Int, 64), GGML_TYPE_I64},     {dtype(Code::UInt, 8), GGML_TYPE_I8},
    {dtype(Code::Bool, 8), GGML_TYPE_I8},      {dtype(Code::UInt, 16), GGML_TYPE_BF16},
};

Array from_dlpack(const DlpackArray& source, const std::optional<std::string>& quantized, bool in_place) {
    const auto known =
        std::ranges::find(kTypes, source.dtype(), &std::pair<nb::dlpack::dtype, ggml_type>::first);
    require<TypeError>(known != std::end(kTypes), "an array has an element type that is not supported");
    const int kind = source.device_type();
    const bool on_gpu = kind == nb::device::cuda::value || kind == nb::device::cuda_managed::value;
    require(on_gpu || kind == nb::device::cpu::value || kind == nb::device::cuda_host::value,
            "an array is neither on the host nor on a CUDA device");
    require(source.ndim() > 0, "an array has no axes");

    Array array(source.data(), known->second, {source.shape_ptr(), source.shape_ptr() + source.ndim()},
                on_gpu ? source.device_id() : Array::kHost);
    for (size_t i = 0; i < source.ndim(); i++) array.strides[i] = source.stride(i) * source.itemsize();
    if (quantized) {
        expect_contiguous(array, "quantised data", Elements::kBytes, {kAny, kAny});
        const ggml_type type = parse_type(*quantized);
        const int64_t block = ggml_type_size(type);
        require(array.shape[1] % block == 0, "rows of ", *quantized, " take a multiple of ", block,
                " bytes, not ", array.shape[1]);
        array = {
            array.data, type, {array.shape[0], array.shape[1] / block * ggml_blck_size(type)}, array.gpu};
    }
    array.owner = std::make_shared<DlpackArray>(source);
    array.transient = !in_place;
    return array;
}

Array reshaped(const Array& array, const std::vector<int64_t>& shape, const std::string& name) {
    Array other(array.data, array.type, shape, array.gpu);
    require(array.size() == other.size(), name, " has shape ", describe(array.shape), "; expected ",
            describe(shape));
    require(array.is_contiguous(), name, " must be contiguous");
    other.owner = array.owner;
    return other;
}

// The array must be contiguous. `as_bytes` gives each row as uint8, for types that DLPack cannot name.
template <class Framework>
nb::ndarray<Framework> to_dlpack(const Array& array, bool as_bytes) {
    std::vector<size_t> shape(array.shape.begin(), array.shape.end());
    if (as_bytes) shape.back() = ggml_row_size(array.type, shape.back());
    const auto known = std::ranges::find(kTypes, as_bytes ? GGML_TYPE_I8 : array.type,
                                         &std::pair<nb::dlpack::dtype, ggml_type>::second);
    const nb::capsule owner(new Array(array), [](void* kept) noexcept { delete static_cast<Array*>(kept); });
    const bool on_gpu = array.gpu != Array::kHost;
    return {array.data,
            shape.size(),
            shape.data(),
            owner,
            nullptr,
            known->first,
            on_gpu ? nb::device::cuda::value : nb::device::cpu::value,
            on_gpu ? array.gpu : 0};
}

nb::ndarray<nb::numpy> converted(const Array& matrix, const std::string& type) {
    Array result;
    {
        const GilReleased released;
        result = convert(matrix, parse_type(type));
    }
    return to_dlpack<nb::numpy>(result, true);
}

}  // namespace

void bind_arrays(nb::module_& m) {
    nb::class_<Array>(
        m, "Array",
        "A view of another framework's array. An empty one stands for an argument that was not given.")
        .def(nb::init<>())
        .def(
            "__init__",
            [](Array* self, const DlpackArray& array, const std::optional<std::string>& quantized,
               bool in_place) { new (self) Array(from_dlpack(array, quantized, in_place)); },
            "array"_a, "quantized"_a = nb::none(), "in_place"_a = false,
            nb::sig("def __init__(self, array: object, quantized: str | None = None, in_place: bool = False) "
                    "-> None"))
        .def_ro("shape", &Array::shape)
        .def("reshaped", &reshaped, "shape"_a, "name"_a)
        .def(
            "dlpack", [](const Array& self) { return to_dlpack<nb::array_api>(self, false); },
            nb::rv_policy::reference, nb::sig("def dlpack(self) -> object"));

    m.def("convert", &converted, "matrix"_a, "type"_a,
          "The bytes of a host matrix in another type, a row after another.",
          nb::sig("def convert(matrix: Array, type: str) -> numpy.typing.NDArray[numpy.uint8]"));
}

}  // namespace pydflash
