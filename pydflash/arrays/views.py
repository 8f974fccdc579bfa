"""How arrays reach native code: as views, converted only where kernels could not read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydflash import _native
from pydflash.arrays.frameworks import Array, NumPy, framework_of, is_packed

NOT_GIVEN = _native.Array()

_READABLE = {"float32", "float16", "bfloat16", "int32", "int64", "bool", "uint8"}
_WIDENED = {"float64": "float32"} | dict.fromkeys(("int8", "int16", "uint16", "uint32", "uint64"), "int64")


@dataclass(frozen=True)
class Quantized:
    """A matrix in one of ggml's types, as bytes [rows, bytes a row] on the host or on the GPU."""

    data: Array
    type: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(weights(self, "data").shape)

    @property
    def nbytes(self) -> int:
        return int(self.data.shape[0] * self.data.shape[1])

    def dequantize(self) -> NDArray[np.float32]:
        return _native.convert(weights(self, "data"), "f32").view(np.float32)


def quantize(matrix: Array, type: str) -> Quantized:
    """A host matrix in a ggml type: "q8_0", "q6_k", "bf16", ..."""
    return Quantized(_native.convert(weights(matrix, "matrix"), type), type.lower())


def as_array(value: Any, name: str) -> Array:
    """Numbers and lists become NumPy arrays."""
    if type(framework_of(value)) is not NumPy:
        return value
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        value = np.from_dlpack(value)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ValueError(f"{name} is out of range: {value}")
    array = np.asarray(value)
    if array.dtype.kind in "OUS":
        raise TypeError(f"{name} must be an array of numbers, not {type(value).__name__}")
    if array.size == 0 and isinstance(value, Sequence):
        return array.astype(np.int64)
    if not array.dtype.isnative or not array.flags.aligned:
        return array.astype(array.dtype.newbyteorder("="))
    return array


def with_axes(value: Any, name: str, *axes: str) -> Array:
    array = as_array(value, name)
    if array.ndim != len(axes):
        raise ValueError(f"{name} has shape {list(array.shape)}; expected [{', '.join(axes)}]")
    return array


def on_host(value: Any, name: str) -> NDArray[Any]:
    array = as_array(value, name)
    return np.asarray(framework_of(array).to_numpy(array))


def one_token(value: Any, name: str) -> Array:
    token = as_array(value, name)
    if tuple(token.shape) not in ((), (1,)):
        raise ValueError(f"{name} must be one token, not an array of shape {list(token.shape)}")
    return token.reshape(1)


def weights(array: Array | Quantized | None, name: str, *, keep: bool = False) -> _native.Array:
    """A view that a head uses in place if it is on a GPU, and copies otherwise."""
    if array is None:
        return NOT_GIVEN
    array, quantized = (array.data, array.type) if isinstance(array, Quantized) else (array, None)
    array = _readable(array, name, packed=True, may_copy=True)
    framework = framework_of(array)
    framework.finish()
    return _view(array, quantized, in_place=keep or framework.on_gpu)


class Call:
    """The arrays of one call. Its results take the framework and the device of the first."""

    def __init__(self, first: Array, out: object = None) -> None:
        self.framework = framework_of(first)
        self.capturable = out is not None and self.framework.on_gpu
        self._handle = self.framework.stream()
        self.stream = _native.Stream(self._handle, not self.capturable)

    def input(
        self, array: Array, name: str, *, packed: bool = False, dtype: str | None = None
    ) -> _native.Array:
        if array is None:
            return NOT_GIVEN
        array = _readable(array, name, packed=packed, may_copy=not self.capturable, dtype=dtype)
        framework = framework_of(array)
        if framework.on_gpu and framework.stream() != self._handle:
            framework.finish()
        return _view(array)

    def temperatures(self, value: Array, count: int) -> _native.Array:
        """A temperature for each of `count` requests, or one number for them all."""
        if value is not None and (array := as_array(value, "temperatures")).ndim == 0:
            # Native code does not check values that lie on a GPU.
            if not 0 <= (temperature := float(array)) <= float(np.finfo(np.float32).max):
                raise ValueError(f"temperatures must be finite and not below 0, not {temperature}")
            value = self.framework.full(count, temperature)
        return self.input(value, "temperatures", dtype="float32")

    def output(self, array: Array, name: str, shape: tuple[int, ...] | None = None) -> _native.Array:
        """A view of a caller's buffer, which is given `shape` if it has as many elements."""
        if array is None:
            return NOT_GIVEN
        framework = framework_of(array)
        if type(framework) is NumPy and not isinstance(array, np.ndarray):
            raise TypeError(f"{name} must be an array, not {type(array).__name__}")
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            raise ValueError(f"{name} is read-only")
        if framework.dtype(array) not in _READABLE or array.ndim == 0:
            raise TypeError(f"{name} cannot be an array of {framework.dtype(array)} with {array.ndim} axes")
        view = _view(array)
        return view if shape is None else view.reshaped(shape, name)


def _readable(value: Any, name: str, *, packed: bool, may_copy: bool, dtype: str | None = None) -> Array:
    array = as_array(value, name)
    framework = framework_of(array)
    found = framework.dtype(array)
    if found not in _READABLE and found not in _WIDENED:
        raise TypeError(f"{name} cannot hold {found}")
    if array.ndim == 0:
        raise ValueError(f"{name} must be an array with axes, not a single number")
    may_copy |= not framework.on_gpu

    if (wanted := dtype or _WIDENED.get(found, found)) != found:
        if not may_copy:
            raise TypeError(f"with out=, {name} must hold {wanted}, not {found}")
        with np.errstate(over="ignore"):
            array = framework.cast(array, wanted)
    shape, strides = tuple(array.shape), framework.strides(array)
    whole_rows = (strides[-1] == 1 or shape[-1] <= 1) and min(strides) >= 0
    if not (is_packed(shape, strides) if packed else whole_rows):
        if not may_copy:
            raise ValueError(f"with out=, {name} must be contiguous, since it cannot be copied")
        array = framework.contiguous(array)
    return array


def _view(array: Array, quantized: str | None = None, *, in_place: bool = False) -> _native.Array:
    return _native.Array(framework_of(array).export(array), quantized, in_place)
