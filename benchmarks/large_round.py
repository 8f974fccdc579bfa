"""Time a chain round beside llama.cpp's, on a random Q4_K target of Qwen3-8B's shape and a 5-layer DFlash2.

Random drafts are rejected, so compare the milliseconds a round. The two files take 5.3 GB while this runs.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import versus
from gguf.vocab import bytes_to_unicode

import pydflash
from pydflash.bench.prompts import PROMPTS
from pydflash.formats import names, transformer, writer
from pydflash.formats.config import Config
from pydflash.formats.dflash import build_dflash
from pydflash.formats.model import Model, Tensor, row_runs

QWEN3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "rope_theta": 1e6,
}
DRAFT_LAYERS, RANK, TAPS, GROUP = 5, 256, 2, 16


@cache
def blocks(width: int) -> Any:
    """A pool of Q4_K blocks, scaled for rows of this width."""
    return pydflash.quantize(
        np.random.default_rng(width).standard_normal((1024, 256), np.float32) / math.sqrt(width), "q4_k"
    ).data


def random_tensor(shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
    if len(shape) != 2:  # Norms, and the convolutions' base kernels.
        return Tensor.of(rng.uniform(0.5, 1, shape).astype(np.float32))

    def pieces() -> Iterator[Any]:
        pool = blocks(shape[1])
        for rows in row_runs(shape):
            yield pool.take(rng.integers(len(pool), size=(rows.stop - rows.start) * shape[1] // 256), axis=0)

    return Tensor(shape, gguf.GGMLQuantizationType.Q4_K, pieces)


def random_tensors(sizes: dict[str, int], groups: list[str]) -> Iterator[tuple[names.Row, Tensor]]:
    rng = np.random.default_rng(sizes["layers"])
    for row in names.rows(sizes["layers"]):
        if row.group in groups:
            yield row, random_tensor(tuple(sizes[axis] for axis in row.shape.split()), rng)


def tokenizer(vocab: int) -> dict[str, Any]:
    """Bytes, the one merge that llama.cpp insists on, fillers, and the end token."""
    tokens = [*bytes_to_unicode().values(), "th", *(f"<{i}>" for i in range(257, vocab - 1)), "<|im_end|>"]
    types = [int(gguf.TokenType.NORMAL)] * (vocab - 1) + [int(gguf.TokenType.CONTROL)]
    keys: dict[str, Any] = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": tokens,
        "token_type": types,
        "merges": ["t h"],
    }
    keys |= {"bos_token_id": vocab - 1, "eos_token_id": vocab - 1}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def target(shape: dict[str, Any]) -> Model:
    sizes = transformer.read_sizes(Config(shape)) | dict.fromkeys(
        ["vocab", "head_vocab"], shape["vocab_size"]
    )
    model = transformer.start_model("qwen3", Config(shape), sizes)
    model.tensors |= {
        row.gguf: t for row, t in random_tensors(sizes, ["core", "qk_norm", "embedding", "head"])
    }
    return model


def drafter(shape: dict[str, Any]) -> Model:
    hidden, vocab = shape["hidden_size"], shape["vocab_size"]
    config = Config(
        shape
        | {
            "num_hidden_layers": DRAFT_LAYERS,
            "target_layer_ids": np.linspace(
                1, shape["num_hidden_layers"] - 3, DRAFT_LAYERS, dtype=int
            ).tolist(),
            "block_size": 8,
            "mask_token_id": vocab - 2,
            "is_causal": False,
            "layer_types": ["sliding_attention"] * DRAFT_LAYERS,
            "sliding_window": 2048,
            "conv_kernel_size": TAPS,
            "conv_group_size": GROUP,
            "selector_rank": RANK,
            "selector_top_k": 16,
        }
    )
    sizes = transformer.read_sizes(config) | {"vocab": vocab, "features": DRAFT_LAYERS * hidden, "rank": RANK}
    sizes |= {"two": 2, "taps": TAPS, "deltas": 2 * TAPS * hidden // GROUP}
    groups = ["core", "qk_norm", "dflash", "conv", "selector"]
    return build_dflash(config, {row.hf: tensor for row, tensor in random_tensors(sizes, groups)})


def write_pair(folder: Path, shape: dict[str, Any]) -> tuple[Path, Path]:
    paths = folder / "target.gguf", folder / "draft.gguf"
    for model, path in zip([target(shape), drafter(shape)], paths, strict=True):
        model.keys |= tokenizer(shape["vocab_size"])
        writer.write_gguf(model, path, None)
    return paths


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", type=Path, help="where to write the files (default: the temporary folder)"
    )
    parser.add_argument(
        "--set",
        nargs=2,
        action="append",
        default=[],
        metavar=("KEY", "N"),
        help=f"change one of {', '.join(QWEN3_8B)}",
    )
    versus.add_arguments(parser)
    parser.set_defaults(modes=["off", "chain"], n_predict=64)
    args = parser.parse_args()
    if unknown := dict(args.set).keys() - QWEN3_8B.keys():
        parser.error(f"--set does not know {min(unknown)}")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        pair = write_pair(Path(folder), QWEN3_8B | {key: int(value) for key, value in args.set})
        return versus.compare(args, *pair, PROMPTS[:2])


if __name__ == "__main__":
    sys.exit(main())
