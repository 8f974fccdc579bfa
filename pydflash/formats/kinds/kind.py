"""The interface of a kind of drafter, through which its checkpoints are converted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydflash.formats.config import Config, Keys
from pydflash.formats.model import Model, Tensor


class Row(NamedTuple):
    """A tensor's names in each dialect, and its shape."""

    group: str
    """The feature that brings the tensor with it."""
    hf: str
    gguf: str
    shape: str
    """Named sizes, slowest axis first."""
    lucebox: str = ""
    """Given where it differs from llama.cpp's name."""


@dataclass(frozen=True, kw_only=True)
class Kind:
    name: str
    shown_settings: Mapping[str, str]
    """The GGUF key of each setting that `describe` shows for it."""


@dataclass(frozen=True, kw_only=True)
class BackboneKind(Kind):
    """A head on the DFlash backbone."""

    add_head: Callable[[Config, dict[str, Tensor], dict[str, int], list[str]], Keys]
    """Takes a checkpoint's config and tensors, and the named sizes and tensor groups found so far.

    If the checkpoint has this head, it adds to the sizes and the groups, and returns the head's GGUF keys.
    """
    tensors: Sequence[Row]
    layer_tensors: Sequence[Row] = ()
    speculators_defaults: Keys = field(default_factory=dict)
    """What the speculators package assumes where a config leaves a setting out."""
    lucebox_settings: Mapping[str, str] = field(default_factory=dict)
    """The config's name for each of its keys in Lucebox's GGUF files."""


@dataclass(frozen=True, kw_only=True)
class StandaloneKind(Kind):
    """A drafter with a GGUF architecture of its own."""

    matches: Callable[[Config], bool]
    read: Callable[[Path, Config], Model]


def labels(config: Config) -> list[str]:
    """A config's class names, and its speculators type."""
    return [*config.items("architectures", str, []), config.text("speculators_model_type", "")]


def calls_itself(config: Config, name: str) -> bool:
    return any(name in label.lower() for label in labels(config))
