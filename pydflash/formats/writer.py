"""Writes a model as GGUF: a piece of a tensor at a time, and all or nothing."""

import os
import struct
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from pydflash.arrays import quantize
from pydflash.errors import ModelError
from pydflash.formats.check import FORMAT_VERSION
from pydflash.formats.files import written_whole
from pydflash.formats.model import Array, Model, Tensor

_FLOATS = (Type.F32, Type.F16, Type.BF16)
_QUANTIZABLE = 8 * 65504  # A block's scale is a float16, and Q4_0 stores an eighth of the largest value.
_K_QUANTS = (Type.Q4_K, Type.Q5_K, Type.Q6_K)
_FILE_TYPES = {Type.F32: "ALL_F32", Type.Q4_K: "MOSTLY_Q4_K_S", Type.Q5_K: "MOSTLY_Q5_K_S"}


def write_gguf(model: Model, path: Path, matrix_type: str | None, *, private: bool = False) -> None:
    """Matrices get `matrix_type`, or keep their own if it is None. Other weights become F32.

    Only its owner can read a `private` file, from the moment that it is created.
    """
    wanted = Type[matrix_type.upper()] if matrix_type else None
    types = {name: _stored_type(tensor, wanted) for name, tensor in model.tensors.items()}
    matrices = Counter(types[name] for name, tensor in model.tensors.items() if len(tensor.shape) == 2)
    if wanted is not None and (others := [f"{n} as {t.name}" for t, n in matrices.items() if t != wanted]):
        block = gguf.GGML_QUANT_SIZES[wanted][0]
        message = f"{wanted.name} needs rows that are a multiple of {block}; stored {' and '.join(others)}"
        warnings.warn(f"{message}, of {matrices.total()} matrices", stacklevel=3)

    with written_whole(path, private=private) as partial:
        write_header(model, types, matrices, partial)
        with open(partial, "ab") as file:
            for name, tensor in model.tensors.items():
                file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
                file.writelines(piece.tobytes() for piece in _encoded(name, tensor, types[name]))
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def write_skeleton(model: Model, path: Path, matrix_type: str | None = None) -> None:
    """The file that `write_gguf` would write, but with a hole in place of the weights, which are not read."""
    wanted = Type[matrix_type.upper()] if matrix_type else None
    types = {name: _stored_type(tensor, wanted) for name, tensor in model.tensors.items()}
    write_header(model, types, Counter(), path)
    sizes = [path.stat().st_size, *(replace(model.tensors[name], type=types[name]).nbytes for name in types)]
    os.truncate(path, sum(size + -size % gguf.GGUF_DEFAULT_ALIGNMENT for size in sizes))


def _stored_type(tensor: Tensor, wanted: Type | None) -> Type:
    # Quantised tensors of three axes hold a matrix for each expert.
    if len(tensor.shape) != 2 and tensor.type not in _K_QUANTS:
        return Type.I64 if tensor.type == Type.I64 else Type.F32
    if wanted is None:
        return tensor.type
    return next(
        t for t in (wanted, Type.Q8_0, Type.F16) if tensor.shape[1] % gguf.GGML_QUANT_SIZES[t][0] == 0
    )


def write_header(model: Model, types: dict[str, Type], matrices: Counter[Type], path: Path) -> None:
    """Writes all that precedes the weights. The commonest type in `matrices` becomes the file's type."""
    keys: dict[str, Any] = model.keys | {
        "general.type": "model",
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        "pydflash.format_version": FORMAT_VERSION,
    }
    for commonest, _ in matrices.most_common(1):
        name = _FILE_TYPES.get(commonest, f"MOSTLY_{commonest.name}")
        keys["general.file_type"] = int(getattr(gguf.LlamaFileType, name, gguf.LlamaFileType.GUESSED))
    writer = gguf.GGUFWriter(path, model.architecture)
    for key, value in sorted(keys.items()):
        if value != []:  # The gguf package cannot write an empty list.
            writer.add_key_value(key, value, _value_type(value))
    for name, tensor in model.tensors.items():
        size = replace(tensor, type=types[name]).nbytes
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, raw_dtype=types[name])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    except (struct.error, OverflowError, UnicodeError) as error:
        raise ModelError(f"a setting or token cannot be stored in a GGUF file: {error}") from error
    finally:
        writer.close()


def _value_type(value: object) -> gguf.GGUFValueType:
    """llama.cpp wants its sizes unsigned, where the gguf package would choose INT32."""
    unsigned = type(value) is int and value >= 0
    return gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)


def _encoded(name: str, tensor: Tensor, stored: Type) -> Iterable[Array]:
    return tensor.pieces() if tensor.type == stored else _converted(name, tensor, stored)


def _converted(name: str, tensor: Tensor, stored: Type) -> Iterator[Array]:
    for rows in tensor.floats():
        if stored not in _FLOATS and not (np.abs(rows) < _QUANTIZABLE).all():
            raise ModelError(f"tensor {name} has values that {stored.name} cannot hold: NaN, or too large")
        if stored in _K_QUANTS:  # The gguf package cannot write these.
            yield quantize(rows, stored.name).data
            continue
        with np.errstate(all="ignore"):
            encoded = gguf.quantize(rows, stored)
        if stored == Type.F16 and (np.isinf(encoded) & np.isfinite(rows)).any():
            raise ModelError(f"tensor {name} has values too large for f16; use bf16")
        yield encoded
