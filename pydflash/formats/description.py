"""Describes a model from its keys and shapes alone."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydflash import _native
from pydflash.formats import converter, hub
from pydflash.formats.check import ASSISTANT, DRAFTERS, LUCEBOX, Role, checked_header, layers_run
from pydflash.formats.config import Config, Keys
from pydflash.formats.files import naming
from pydflash.formats.resolve import StrPath
from pydflash.formats.skeleton import native_file, without_weights

Format = Literal["GGUF", "Lucebox GGUF", "Hugging Face folder"]

_SETTINGS = {
    "context_length": "{}.context_length",
    "block_size": "{}.block_size",
    "target_layers": "{}.target_layers",
    "target_block_count": "pydflash.target_block_count",
    "heads": "{}.attention.head_count",
    "kv_heads": "{}.attention.head_count_kv",
    "head_size": "{}.attention.key_length",
    "sliding_window": "{}.attention.sliding_window",
    "rope_theta": "{}.rope.freq_base",
    "rope_scaling": "{}.rope.scaling.type",
    "experts": "{}.expert_count",
    "mtp_layers": "{}.nextn_predict_layers",
    "sample_from_anchor": "{}.sample_from_anchor",
    "output_multiplier": "{}.logit_scale",
    "soft_cap": "{}.final_logit_softcapping",
    "tokenizer": "tokenizer.ggml.model",
    "format_version": "pydflash.format_version",
}


@dataclass(frozen=True)
class Description:
    path: Path
    format: Format
    role: Literal["target", "drafter"]
    kind: str
    """A target's architecture as llama.cpp names it, or a drafter's kind, such as "dflash2"."""
    layers: int
    """0 for an Arctic speculator."""
    hidden_size: int
    vocab_size: int | None
    """None for a plain DFlash drafter whose file does not say."""
    parameters: int
    weight_bytes: int
    types: dict[str, int]
    """The bytes that are stored in each ggml type, most first."""
    settings: dict[str, Any]
    """What else a user would ask about, where the file states it: block_size, sliding_window, and so on."""
    keys: Keys = field(repr=False)
    """Every GGUF key but the tokenizer's lists."""
    shapes: dict[str, tuple[int, ...]] = field(repr=False)


class _Stored(NamedTuple):
    shape: tuple[int, ...]
    type: str
    nbytes: int


def describe(model: StrPath, role: Role = "any", *, target: StrPath | None = None) -> Description:
    """Describe a file, a folder or `repo[:quant]`. No weights are read or downloaded.

    `target` is needed only for a drafter whose file leaves its feature layers to the target's depth.
    """
    with hub.showing_previews():
        target = None if target is None else without_weights(target, "target")
        return describe_path(without_weights(model, role), role, target)


def describe_path(path: Path, role: Role, target: Path | None = None) -> Description:
    """Describes the file that `without_weights` gives, which has only keys and shapes."""
    format: Format = "Hugging Face folder" if path.is_dir() else "GGUF"
    contents = None
    if path.is_dir() or checked_header(path, role).architecture in LUCEBOX:
        from pydflash.formats.reader import read_if_supported

        contents = read_if_supported(path, role, target)
    if contents is None:
        header = checked_header(converter.skeleton(path) if path.is_dir() else path, role)
        architecture, keys = header.architecture, header.keys
        tensors = {name: _Stored(*entry[:3]) for name, entry in header.tensors.items()}
    else:
        format = format if path.is_dir() else "Lucebox GGUF"
        architecture, keys = contents.architecture, contents.keys
        tensors = {name: _Stored(t.shape, t.type.name, t.nbytes) for name, t in contents.tensors.items()}

    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    types: Counter[str] = Counter()
    for tensor in tensors.values():
        types[tensor.type] += tensor.nbytes
    shown = {name: key.format(architecture) for name, key in _SETTINGS.items()}
    if architecture in DRAFTERS:
        with native_file(path, "drafter", target) as file:
            found = _native.describe_draft(file)
        kind, layers, hidden = found.kind, found.layers, found.hidden_size
        vocab_size = found.vocab_size or _token_count(keys, shapes)
        shown |= _settings_of_kinds()
    else:
        kind, vocab_size = architecture, _token_count(keys, shapes)
        with naming(path):
            layers = layers_run(architecture, Config(keys))
            hidden = Config(keys).integer(f"{architecture}.embedding_length")
    return Description(
        path=hub.shown(path),
        format=format,
        role="drafter" if architecture in (*DRAFTERS, ASSISTANT) or role == "drafter" else "target",
        kind=kind,
        layers=layers,
        hidden_size=hidden,
        vocab_size=vocab_size,
        parameters=sum(map(math.prod, shapes.values())),
        weight_bytes=types.total(),
        types=dict(types.most_common()),
        settings={name: keys[key] for name, key in shown.items() if key in keys},
        keys={k: v for k, v in keys.items() if not (k.startswith("tokenizer.") and type(v) in (list, range))},
        shapes=shapes,
    )


def _settings_of_kinds() -> dict[str, str]:
    from pydflash.formats.kinds import KINDS  # It imports the gguf package, which is slow.

    return {name: key for kind in KINDS for name, key in kind.shown_settings.items()}


def _token_count(keys: Keys, shapes: dict[str, tuple[int, ...]]) -> int | None:
    if isinstance(tokens := keys.get("tokenizer.ggml.tokens"), list | range):
        return len(tokens)
    return shapes["token_embd.weight"][0] if "token_embd.weight" in shapes else None
