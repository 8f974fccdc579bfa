"""Arrays of NumPy, PyTorch, CuPy and JAX, as native code reads and writes them."""

from pydflash.arrays.views import (
    NOT_GIVEN,
    Call,
    Quantized,
    as_array,
    on_host,
    one_token,
    quantize,
    weights,
    with_axes,
)

__all__ = [
    "NOT_GIVEN",
    "Call",
    "Quantized",
    "as_array",
    "on_host",
    "one_token",
    "quantize",
    "weights",
    "with_axes",
]
