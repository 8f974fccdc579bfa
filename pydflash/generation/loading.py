"""Loading a generator: the target's options, the choice of files, and the warnings about what was loaded."""

import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from pydflash import _native, formats
from pydflash.core.arguments import assign
from pydflash.errors import BadTypeError, DraftWarning, ModelError, warn
from pydflash.formats.cache import cache_dir
from pydflash.formats.pair import resolve_pair
from pydflash.formats.projector import projector_beside, resolve_projector, try_projector
from pydflash.formats.resolve import StrPath, resolve_adapter
from pydflash.generation.drafters import (
    DraftFunction,
    SpecTypes,
    TreeFunction,
    as_tree_function,
    own_mtp_loads,
    parse_spec_type,
    warn_of_unused_mtp,
)
from pydflash.generation.foreign_names import LOAD_HINTS, unknown_option
from pydflash.generation.images.sources import MediaAccess
from pydflash.generation.info import GeneratorInfo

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
    """MiB of host memory for the caches of conversations that have lost their slot."""

    mmproj: StrPath | Literal[False] | None
    """The projector that reads images. By default it is the one in the target's repository or checkpoint."""
    mmproj_offload: bool | None
    image_min_tokens: int | None
    image_max_tokens: int | None
    media_path: StrPath | None
    """The folder that an image's file: URL may name files in."""
    media_allow_urls: bool | None
    """Whether an image's http: or https: URL is downloaded, if its address is a public one."""
    media_allow_private_urls: bool | None
    """The same for any address."""


def target_options(
    target: StrPath | None,
    n_ctx: int | Literal["auto"] | None,
    n_parallel: int | Literal["auto"],
    n_gpu_layers: int | Literal["auto"] | None,
    more: LoadOptions,
    **fields: Any,
) -> _native.TargetOptions:
    """`fields` are the keywords of `Generator` that go into the native options as they are."""
    if unknown := more.keys() - LoadOptions.__optional_keys__:
        known = {"n_ctx", "n_parallel", "n_gpu_layers", *fields, *LoadOptions.__optional_keys__}
        raise unknown_option(min(unknown), known - {"max_draft"}, LOAD_HINTS)
    options = _native.TargetOptions()
    assign(
        options,
        n_ctx=None if n_ctx == "auto" else n_ctx,
        fit_context=n_ctx in ("auto", None),
        n_parallel=-1 if n_parallel == "auto" else n_parallel,
        n_gpu_layers=None if n_gpu_layers == "auto" else n_gpu_layers,
        fit_layers=n_gpu_layers in ("auto", None),
        **fields,
    )
    options.set_check_folder(cache_dir() / "checked")
    if options.device != "auto":
        for name in options.device.split(","):
            _native.find_device(name)  # fails before any download
    _assign_load_options(options, more, formats.DEFAULT_TARGET if target is None else target)
    return options


def _assign_load_options(native: _native.TargetOptions, options: Mapping[str, Any], target: StrPath) -> None:
    values = {
        name: value for name, value in options.items() if name != "mmproj" and not name.startswith("media_")
    }
    for adapter in values.pop("lora", None) or ():
        match adapter:
            case (str() | os.PathLike() as path, int() | float() as scale):
                native.add_lora(resolve_adapter(path, target=target), scale)
            case _:
                raise BadTypeError(f"lora must be a list of (path, scale), not {options['lora']!r:.80}")
    assign(native.rope, **{name: value for name, value in values.items() if name.startswith(_ROPE)})
    assign(native, **{name: value for name, value in values.items() if not name.startswith(_ROPE)})


class Models(NamedTuple):
    """The files to load, and the other sources of drafts."""

    target: Path
    draft: Path | None
    function: TreeFunction | None
    spec_types: SpecTypes
    own_mtp: bool
    """Whether the MTP layer in the target's file drafts, if it fits in memory."""
    wants_drafter: bool


def choose_models(
    target: StrPath | None,
    draft: StrPath | DraftFunction | Literal[False] | None,
    spec_type: str | Sequence[str] | None,
) -> Models:
    """Downloads and converts them where that is needed."""
    usual = SpecTypes((), lookup=draft is not False and not callable(draft))
    kinds, lookup = types = usual if spec_type is None else parse_spec_type(spec_type)
    bundled = target in (None, formats.DEFAULT_TARGET) and spec_type is None
    none = spec_type is not None and not kinds and not lookup
    plain = none or draft is False or (draft is None and not bundled and not kinds)
    function = as_tree_function(draft) if callable(draft) and not plain else None
    target_file, draft_file = resolve_pair(target, False if plain or callable(draft) else draft, kinds)
    mtp = draft is None and draft_file is None and spec_type is None and own_mtp_loads(target_file)
    return Models(target_file, draft_file, function, types, mtp, wants_drafter=not plain)


def media_access(options: LoadOptions) -> MediaAccess:
    given: dict[str, Any] = {
        name: value for name, value in options.items() if name.startswith("media_") and value
    }
    return MediaAccess(**given)


def choose_projector(
    target: StrPath | None, target_file: Path, mmproj: StrPath | Literal[False] | None
) -> Path | None:
    """A projector that was not asked for must not keep a model from reading text."""
    if mmproj is False or (mmproj is None and target is None):
        return None
    if not isinstance(mmproj, str | os.PathLike | None):
        raise BadTypeError(f"mmproj must be a path, a hub name or False, not {type(mmproj).__name__}")
    try:
        file = projector_beside(target or "") if mmproj is None else resolve_projector(mmproj)
        if file:
            try_projector(target_file, file)
    except (ModelError, FileNotFoundError) as error:
        if mmproj is not None:
            raise
        warn(f"images cannot be read: {error}; mmproj=False (--no-mmproj) skips the projector", UserWarning)
        return None
    return file


def load(
    models: Models, options: _native.TargetOptions, screen: bool, sample_from_anchor: bool | None
) -> tuple[_native.Generator, Path | None]:
    """The native generator, and the file that drafts. The caller must keep `models.function` alive."""
    engine = _native.Generator(
        models.target,
        options,
        models.draft or "",
        # The garbage collector cannot see a cycle through native code, so that gets a weak reference.
        models.function and weakref.proxy(models.function),
        screen,
        sample_from_anchor,
        models.spec_types.lookup,
        models.own_mtp,
    )
    if refusal := engine.info.mtp_refusal:
        warn_of_unused_mtp(os.fsdecode(refusal))
    return engine, models.target if models.own_mtp and not refusal else models.draft


def check_drafter(models: Models, spec_type: str | Sequence[str] | None, info: GeneratorInfo) -> None:
    if models.spec_types.kinds and info.draft_kind not in models.spec_types.kinds:
        raise ModelError(f"spec_type is {spec_type}, but the drafter is {info.draft_kind or 'missing'}")
    if models.wants_drafter and info.chain_refusal:
        warn(f"the drafter cannot be used: {info.chain_refusal}", DraftWarning)


def warn_past_trained_context(n_ctx: int, n_ctx_train: int) -> None:
    if n_ctx > n_ctx_train > 0:
        warn(
            f"n_ctx (-c) is {n_ctx}, but the target was trained on {n_ctx_train} tokens; "
            "expect poor text past that length",
            UserWarning,
        )
