"""Random targets and drafters at users' sizes.

A target has a Q6_K head. Its other matrices have one type, or a published mix. A drafter's are Q4_K.
"""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

from pydflash.bench.targets import Shape, random_mtp_layer, random_target
from pydflash.bench.weights import RandomTensors
from pydflash.formats import names, transformer, writer
from pydflash.formats.config import Config
from pydflash.formats.dflash import build_dflash
from pydflash.formats.model import Model

_DRAFT_LAYERS, _RANK, _TAPS, _GROUP = 5, 256, 2, 16

SHAPES = {
    "8b": Shape("qwen3", 4096, 12288, 36, 151936),
    "27b": Shape("qwen35", 5120, 17408, 64, 248320),
    "30b-a3b": Shape("qwen3moe", 2048, 8 * 768, 48, 151936, 32, 4, experts=128, experts_used=8),
    "gemma-4-26b": Shape("gemma4", 2816, 8 * 704, 30, 262144, experts=128, experts_used=8),
    "glm-4.7-flash": Shape("deepseek2", 2048, 4 * 1536, 47, 154880, experts=64, experts_used=4),
    "nemotron-3-nano": Shape("nemotron_h_moe", 2688, 6 * 1856, 52, 131072, experts=128, experts_used=6),
}


def write_pair(folder: Path, shape: Shape) -> tuple[Path, Path]:
    target, draft = folder / "target.gguf", folder / "draft.gguf"
    write_target(target, shape)
    write_drafter(draft, shape)
    return target, draft


def write_target(path: Path, shape: Shape, weights: str = "q4_k", even_routing: bool = False) -> None:
    """`weights` is a type, or one of `weights.MIXES`."""
    _write(random_target(shape, weights, even_routing), shape, path)


def write_drafter(path: Path, shape: Shape) -> None:
    """A DFlash2 drafter. llama.cpp gives no hidden states of a `deepseek2`, so that gets an MTP layer."""
    _write(random_mtp_layer(shape) if shape.architecture == "deepseek2" else _drafter(shape), shape, path)


def _write(model: Model, shape: Shape, path: Path) -> None:
    """Unlike `write_gguf`, this keeps every type, and neither copies the weights nor waits for the disk."""
    model.keys |= _tokenizer(shape.vocab_size)
    partial = path.with_suffix(".partial")
    try:
        types = {name: tensor.type for name, tensor in model.tensors.items()}
        writer.write_header(model, types, Counter(), partial)
        with open(partial, "ab") as file:
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            for tensor in model.tensors.values():
                file.writelines(np.ascontiguousarray(piece).data for piece in tensor.pieces())
                file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _drafter(shape: Shape) -> Model:
    hidden, vocab = shape.hidden_size, shape.vocab_size
    config = Config(
        vars(shape)
        | {
            "rope_theta": 1e6,
            "num_hidden_layers": _DRAFT_LAYERS,
            "target_layer_ids": np.linspace(
                1, shape.num_hidden_layers - 3, _DRAFT_LAYERS, dtype=int
            ).tolist(),
            "block_size": 8,
            "mask_token_id": vocab - 2,
            "is_causal": False,
            "layer_types": ["sliding_attention"] * _DRAFT_LAYERS,
            "sliding_window": 2048,
            "conv_kernel_size": _TAPS,
            "conv_group_size": _GROUP,
            "selector_rank": _RANK,
            "selector_top_k": 16,
        }
    )
    sizes = transformer.read_sizes(config) | {
        "vocab": vocab,
        "features": _DRAFT_LAYERS * hidden,
        "rank": _RANK,
    }
    sizes |= {"two": 2, "taps": _TAPS, "deltas": 2 * _TAPS * hidden // _GROUP}
    random, tensors = RandomTensors(), {}
    for row in names.rows(_DRAFT_LAYERS):
        if row.group in ("core", "qk_norm", "dflash", "conv", "selector"):
            axes = [sizes[axis] for axis in row.shape.split()]
            tensors[row.hf] = random.matrix(*axes) if len(axes) == 2 else random.uniform(*axes)
    return build_dflash(config, tensors)


def _tokenizer(vocab: int) -> Mapping[str, Any]:
    """Bytes, the one merge that llama.cpp insists on, fillers, and the end token."""
    keys = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [
            *bytes_to_unicode().values(),
            "th",
            *(f"<{i}>" for i in range(257, vocab - 1)),
            "<|im_end|>",
        ],
        "token_type": [int(gguf.TokenType.NORMAL)] * (vocab - 1) + [int(gguf.TokenType.CONTROL)],
        "merges": ["t h"],
        "bos_token_id": vocab - 1,
        "eos_token_id": vocab - 1,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
