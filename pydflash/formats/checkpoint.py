"""The tensors of a Hugging Face folder: safetensors, sharded or not, or PyTorch pickles."""

import os
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy the bfloat16 that safetensors asks it for.
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors import SafetensorError, safe_open

from pydflash.errors import ModelError
from pydflash.formats.config import Config, read_json
from pydflash.formats.files import refuse_placeholder
from pydflash.formats.model import Array, Tensor, row_runs

_SAFETENSORS_TYPES = {"F32": Type.F32, "F16": Type.F16, "BF16": Type.BF16, "I64": Type.I64, "I32": Type.I64}
_TORCH_TYPES = {
    "torch.float32": Type.F32,
    "torch.float16": Type.F16,
    "torch.bfloat16": Type.BF16,
    "torch.int64": Type.I64,
}
# Found in checkpoints, but used only in training or recomputed from the config.
_NOT_WEIGHTS = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight", "rotary_emb.inv_freq")


def read_tensors(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in weight_files(folder):
        refuse_placeholder(file)
        for name, tensor in _safetensors(file) if file.suffix == ".safetensors" else _pickled(file):
            name = name.removeprefix("model.").removeprefix("speculator.")
            if name in tensors:
                raise ModelError(f"tensor {name} appears twice, again in {file.name}")
            tensors[name] = tensor
    return tensors


def load_pickle(file: Path) -> dict[str, Any]:
    try:
        import torch
    except ImportError as error:
        raise ModelError(f"{file.name} is a pickle, which needs torch: pip install torch") from error
    try:
        values = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise ModelError(f"{file.name} cannot be read as weights: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict):
        raise ModelError(f"{file.name} must hold a dictionary, not {type(values).__name__}")
    return values


def from_torch(name: str, value: Any) -> Tensor:
    import torch

    if not isinstance(value, torch.Tensor):
        raise ModelError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_meta:
        raise ModelError(f"tensor {name} is sparse or has no values, which is not supported")
    shape = tuple(value.shape)

    def pieces() -> Iterator[Array]:
        for rows in row_runs(shape):
            yield value[rows].detach().contiguous().view(torch.uint8).numpy()

    return Tensor(shape, _type(name, str(value.dtype), _TORCH_TYPES), pieces)


def weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            shards = Config(read_json(index)).section("weight_map")
            files = sorted({folder / Path(shards.text(tensor)).name for tensor in shards.values})
            for file in files:
                if not os.path.isfile(file):
                    raise FileNotFoundError(f"{index} names {file.name}, which is missing")
            return files
        if files := sorted(filter(Path.is_file, folder.glob(name.replace(".", "*.")))):
            return files
    raise FileNotFoundError(f"{folder} has no model.safetensors or pytorch_model.bin")


def _safetensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    try:
        with safe_open(file, "np") as opened:
            for name in opened.keys():  # noqa: SIM118  It is not iterable.
                if not name.endswith(_NOT_WEIGHTS):
                    entry = opened.get_slice(name)
                    shape, type = tuple(entry.get_shape()), _type(name, entry.get_dtype(), _SAFETENSORS_TYPES)
                    yield name, Tensor(shape, type, partial(_safetensors_pieces, file, name, shape))
    except SafetensorError as error:
        raise ModelError(f"{file.name} is not a sound safetensors file: {error}") from error


def _safetensors_pieces(file: Path, name: str, shape: tuple[int, ...]) -> Iterator[Array]:
    for rows in row_runs(shape):
        with safe_open(file, "np") as opened:  # Opened for each piece, so that mapped pages do not pile up.
            piece = opened.get_slice(name)[rows]
        yield piece.astype(np.int64) if piece.dtype == np.int32 else piece


def _pickled(file: Path) -> Iterator[tuple[str, Tensor]]:
    for name, value in load_pickle(file).items():
        if not str(name).endswith(_NOT_WEIGHTS):
            yield str(name), from_torch(name, value)


def _type(name: str, dtype: str, types: dict[str, Type]) -> Type:
    if dtype not in types:
        raise ModelError(f"tensor {name} has type {dtype}, which is not supported")
    return types[dtype]
