"""The few things that differ between NumPy, PyTorch, CuPy and JAX. Only NumPy is ever imported here."""

import functools
import sys
from typing import Any

import numpy as np

Array = Any
"""An array of any of the four frameworks."""

_LEGACY_STREAM = 1  # CUDA's handle for the default stream, which the frameworks call 0


@functools.lru_cache(typed=True)
def _dtype_name(dtype: object) -> str:
    """NumPy takes microseconds to spell one, and a call asks for each of its arrays."""
    return str(dtype).removeprefix("torch.")


class NumPy:
    """An array's framework and device. The subclasses are those of the other three."""

    on_gpu = False

    def __init__(self, like: Array) -> None:
        pass

    def stream(self) -> int:
        """The CUDA stream to work on; 0 asks for the head's own, and for a wait."""
        return 0

    def finish(self) -> None:
        """Waits until the arrays' values are there."""

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return np.empty(shape, dtype)

    def full(self, count: int, value: float) -> Array:
        """float32 [count], made where a CUDA graph's capture allows."""
        return np.full(count, value, np.float32)

    def from_numpy(self, array: Array) -> Array:
        return array

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)

    def dtype(self, array: Array) -> str:
        return _dtype_name(array.dtype)

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype)

    def strides(self, array: Array) -> tuple[int, ...]:
        """In elements; -1 for one that is no whole number of them."""
        return tuple(-1 if s % array.itemsize else s // array.itemsize for s in array.strides)

    def contiguous(self, array: Array) -> Array:
        return np.array(array, order="C")

    def export(self, array: Array) -> object:
        return array.view(np.uint16) if self.dtype(array) == "bfloat16" else array


class Torch(NumPy):
    def __init__(self, like: Array) -> None:
        self.torch, self.device, self.on_gpu = sys.modules["torch"], like.device, like.is_cuda
        if like.device.type not in ("cpu", "cuda"):
            raise ValueError(f"a tensor is on the {like.device.type} device; expected cpu or cuda")

    def stream(self) -> int:
        return (
            (self.torch.cuda.current_stream(self.device).cuda_stream or _LEGACY_STREAM) if self.on_gpu else 0
        )

    def finish(self) -> None:
        if self.on_gpu:
            self.torch.cuda.current_stream(self.device).synchronize()

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.torch.empty(shape, dtype=getattr(self.torch, dtype), device=self.device)

    def full(self, count: int, value: float) -> Array:
        return self.torch.full((count,), value, dtype=self.torch.float32, device=self.device)

    def from_numpy(self, array: Array) -> Array:
        return self.torch.tensor(array, device=self.device)

    def to_numpy(self, array: Array) -> Array:
        return (array.float() if array.dtype == self.torch.bfloat16 else array).numpy(force=True)

    def cast(self, array: Array, dtype: str) -> Array:
        return array.to(getattr(self.torch, dtype))

    def strides(self, array: Array) -> tuple[int, ...]:
        return tuple(array.stride())

    def contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def export(self, array: Array) -> object:
        return self.torch.utils.dlpack.to_dlpack(array.detach().resolve_neg())


class CuPy(NumPy):
    on_gpu = True

    def __init__(self, like: Array) -> None:
        self.cupy, self.device = sys.modules["cupy"], like.device

    def stream(self) -> int:
        return self.cupy.cuda.get_current_stream(self.device.id).ptr or _LEGACY_STREAM

    def finish(self) -> None:
        self.cupy.cuda.get_current_stream(self.device.id).synchronize()

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        with self.device:
            return self.cupy.empty(shape, dtype)

    def full(self, count: int, value: float) -> Array:
        with self.device:
            return self.cupy.full(count, value, "float32")

    def from_numpy(self, array: Array) -> Array:
        with self.device:
            return self.cupy.asarray(array)

    def to_numpy(self, array: Array) -> Array:
        return array.get()

    def contiguous(self, array: Array) -> Array:
        return array.copy(order="C")

    def export(self, array: Array) -> object:
        return super().export(array).__dlpack__(stream=-1)  # type: ignore[attr-defined]


class Jax(NumPy):
    """JAX shows no stream, so a call waits for its inputs and for its results."""

    def __init__(self, like: Array) -> None:
        if len(like.devices()) != 1:
            raise ValueError("a JAX array is spread over several devices")
        self.jax, (self.device,) = sys.modules["jax"], like.devices()
        self.on_gpu = self.device.platform != "cpu"

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        with self.jax.enable_x64(True):
            return self.jax.numpy.zeros(shape, dtype, device=self.device)

    def from_numpy(self, array: Array) -> Array:
        return self.jax.device_put(array, self.device)

    def strides(self, array: Array) -> tuple[int, ...]:
        return _packed(array.shape)

    def export(self, array: Array) -> object:
        return array.block_until_ready().__dlpack__()


def framework_of(array: Array) -> NumPy:
    if not isinstance(array, np.ndarray):
        for module, name, framework in (
            ("torch", "Tensor", Torch),
            ("cupy", "ndarray", CuPy),
            ("jax", "Array", Jax),
        ):
            if isinstance(array, getattr(sys.modules.get(module), name, ())):
                return framework(array)
    return NumPy(array)


def is_packed(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return all(size <= 1 or a == b for size, a, b in zip(shape, strides, _packed(shape), strict=True))


def _packed(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for i in range(len(shape) - 1, 0, -1):
        strides[i - 1] = strides[i] * shape[i]
    return tuple(strides)
