"""The options with which llama.cpp loads a target, beyond those that `Generator` names itself."""

import os
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from pydflash import _native
from pydflash.core.arguments import assign
from pydflash.errors import BadTypeError, warn
from pydflash.formats.cache import cache_dir
from pydflash.formats.resolve import StrPath, resolve_adapter

_ROPE = ("rope_", "yarn_")


class LoadOptions(TypedDict, total=False):
    """More keywords of `Generator`, with the meanings of llama.cpp's flags. None gives one its default."""

    main_gpu: int | None
    override_tensor: Sequence[tuple[str, str]] | None
    """Regular expressions for tensors' names, each with their device, such as "cpu"."""
    load_mode: Literal["auto", "none", "mmap", "mlock", "mmap+mlock", "dio"] | None
    kv_offload: bool | None
    fit_target: Sequence[int] | None
    """The MiB that "auto" leaves free on each GPU."""
    fit_ctx: int | None
    """The least `n_ctx` that "auto" chooses."""

    lora: Sequence[tuple[StrPath, float]] | None
    """Adapters, as GGUF files, PEFT folders or hub names, each with its scale."""
    rope_scaling: Literal["none", "linear", "yarn"] | None
    rope_freq_base: float | None
    rope_freq_scale: float | None
    yarn_orig_ctx: int | None
    yarn_ext_factor: float | None
    yarn_attn_factor: float | None
    yarn_beta_fast: float | None
    yarn_beta_slow: float | None

    ctx_checkpoints: int | None
    checkpoint_min_step: int | None
    cache_ram: int | None
    """MiB of host memory for the caches of conversations that have lost their lane."""


def assign_load_options(native: _native.TargetOptions, options: LoadOptions, target: StrPath) -> None:
    if unknown := options.keys() - LoadOptions.__optional_keys__:
        raise BadTypeError(f"there is no option {min(unknown)!r}")
    native.set_check_folder(cache_dir() / "checked")
    values: dict[str, Any] = dict(options)
    for adapter in values.pop("lora", None) or ():
        match adapter:
            case (str() | os.PathLike() as path, int() | float() as scale):
                native.add_lora(resolve_adapter(path, target=target), scale)
            case _:
                raise BadTypeError(f"lora must be a list of (path, scale), not {options['lora']!r:.80}")
    assign(native.rope, **{name: value for name, value in values.items() if name.startswith(_ROPE)})
    assign(native, **{name: value for name, value in values.items() if not name.startswith(_ROPE)})


def warn_past_trained_context(n_ctx: int, n_ctx_train: int) -> None:
    if n_ctx > n_ctx_train > 0:
        warn(
            f"n_ctx (-c) is {n_ctx}, but the target was trained on {n_ctx_train} tokens; "
            "expect poor text past that length",
            UserWarning,
        )
