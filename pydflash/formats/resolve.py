"""From what a user names to a GGUF file. Conversion code is imported only when there is work for it."""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from pydflash import _native
from pydflash.errors import ModelError
from pydflash.formats import adapter, converter, hub, repository
from pydflash.formats.cache import cached, check_once
from pydflash.formats.check import DRAFTERS, LUCEBOX, Role, checked_header, leaves_layers_open, target_depth
from pydflash.formats.files import is_public, parts
from pydflash.formats.probe import probe_load

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TYPE = "q8_0"
TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_k", "q5_k", "q6_k")

StrPath = str | os.PathLike[str]

_CHECKPOINT_FILES = (
    "config.json",
    "model*.safetensors*",
    "pytorch_model*.bin*",
    "adapter_config.json",
    "adapter_model.*",
)

# The kinds of file that each role takes from a repository, best first.
# An adapter is no target, but it is found so that the error can say how to use it.
TARGET_CHOICES = ("model", "checkpoint", "gguf", "adapter")
_CHOICES: dict[Role, Sequence[str]] = {
    "target": TARGET_CHOICES,
    "any": TARGET_CHOICES,
    "drafter": (*repository.SIDECARS, *TARGET_CHOICES),
    "tokenizer": ("tokenizer", "model", "gguf"),
}
_CONVERTIBLE = ("checkpoint", "adapter", "dspark", "dflash", "model", "gguf")


def bundled_drafter() -> Path:
    """The DFlash2 drafter for `DEFAULT_TARGET` that ships in the package."""
    return Path(__file__).parents[1] / "data" / "smollm2-135m-dflash2-q8_0.gguf"


def resolve_target(model: StrPath | None) -> Path:
    """The GGUF file of a target, given as a file, a folder, `repo[:quant]`, or None for the default.

    llama.cpp has loaded that file once, in a child process, without an error or an abort.
    """
    model = DEFAULT_TARGET if model is None else model
    path = locate(model, "target")
    if path.is_dir():
        path = _converted(model, path, "target", DEFAULT_TYPE if model == DEFAULT_TARGET else None)
    _try_target(path)
    return path


def resolve_draft(model: StrPath | None, *, target: StrPath | None = None, kinds: Sequence[str] = ()) -> Path:
    """The GGUF file of a drafter, given as a file, a folder, `repo[:quant]`, or None for the bundled one.

    `target` is needed only for a drafter whose file leaves its feature layers to the target's depth.
    Where a repository or a folder holds several drafters, one of `kinds` is taken.
    """
    if model is None:
        return bundled_drafter()
    if model == DEFAULT_TARGET:
        return resolve_target(model)
    path = locate(model, "drafter", drafter_choices(kinds))
    if not needs_converting(path, "drafter"):
        return path
    needs_target = path.is_file() and leaves_layers_open(checked_header(path, "drafter"))
    return _converted(
        model, path, "drafter", None, locate(target, "target") if target and needs_target else None
    )


def resolve_adapter(model: StrPath, *, target: StrPath | None = None) -> Path:
    """The GGUF file of a LoRA adapter, given as a file, a PEFT folder or a hub name.

    Converting one takes its base's settings: from `target` if that is a checkpoint, else from the model that
    the adapter names.
    """
    path = locate(model, "any", ("adapter", "model"))
    if path.is_file():
        return path
    base = adapter.base_settings(path, locate(target, "target", weights=False) if target else None)

    def build(output: Path) -> None:
        print(f"converting {label_of(model, path)} into {output.parent}", file=sys.stderr)
        adapter.write_adapter(path, base, output, "f32")

    return cached(path, label_of(model, path), f"adapter for {base}", build)


def has_mtp_layer(path: Path) -> bool:
    """Whether a target, as `locate` gives it, holds a layer for multi-token prediction."""
    return path.is_file() and any(".nextn." in name for name in checked_header(path, "target").tensors)


def sidecar_choices(kinds: Sequence[str]) -> list[str]:
    """The kinds of file that may hold a drafter of one of these kinds. With none, any drafter will do."""
    marks = {kind.spec_type for kind in _native.drafter_kinds() if kind.name in kinds}
    if not kinds:
        return list(repository.SIDECARS)
    return [
        mark for mark in repository.SIDECARS if mark in marks or (mark == "draft" and marks != {"simple"})
    ]


def drafter_choices(kinds: Sequence[str]) -> list[str]:
    """A drafter that has a repository to itself may be named like any model."""
    return [*sidecar_choices(kinds), "model", "checkpoint", "gguf"]


def needs_converting(path: Path, role: Role) -> bool:
    """Native code reads llama.cpp's models from any GGUF, and its own from a single one in that dialect."""
    if path.is_dir() or role == "target":
        return path.is_dir()
    architecture = checked_header(path, role).architecture
    return architecture in LUCEBOX or (architecture in DRAFTERS and len(parts(path)) > 1)


def try_drafter(target: Path, draft: Path) -> None:
    """A drafter that llama.cpp loads gets a probe load too, beside its target. Both are GGUF files."""

    def check() -> None:
        if problem := probe_load(target, extension, draft):
            raise ModelError(f"{draft}: {problem}")

    extension = Path(_native.__file__)
    if checked_header(draft, "drafter").architecture not in DRAFTERS:
        check_once(check, target, draft, extension)


def convert(
    source: StrPath,
    output: StrPath,
    *,
    type: str = "q8_0",
    target: StrPath | None = None,
    mmproj: bool = False,
) -> Path:
    """Write a drafter, a target or a LoRA adapter as a GGUF file whose matrices have the given type.

    `target` gives a drafter its target's tokenizer, without which llama.cpp will not load it. For an
    adapter it is the base model. `mmproj` writes a checkpoint's projector in place of its language model.
    """
    from pydflash.formats import reader, writer

    if str(type).lower() not in TYPES:
        raise ValueError(f"type must be one of {', '.join(TYPES)}, not {type!r}")
    output = Path(os.path.expanduser(output))
    if output.exists() and not output.is_file():
        raise ValueError(f"the output {output} is a folder or a device; name a file")
    if not output.parent.is_dir():
        raise FileNotFoundError(f"the output's folder {output.parent} does not exist")
    name, type = source, type.lower()
    source = locate(source, "any", _CONVERTIBLE)
    _refuse_overwriting(source, output)
    if target is not None:
        target = locate(target, "tokenizer", weights=False)
        _refuse_overwriting(target, output)
    private = not is_public(source)
    if mmproj:
        if target is not None or not (source / "config.json").is_file():
            raise ValueError("mmproj takes a checkpoint with a config.json, and no target")
        converter.require(source, "a projector is asked for")
        converter.convert_model(
            source, output, type, name=label_of(name, source), private=private, mmproj=True
        )
    elif adapter.is_adapter(source):
        adapter.write_adapter(source, adapter.base_settings(source, target), output, type)
    elif model := reader.read_if_supported(source, "any", target):
        if target is not None:
            reader.add_tokenizer(model, target)
        writer.write_gguf(model, output, type, private=private)
    elif target is not None:
        raise ValueError(f"target is only for drafters and adapters, and {source} is neither")
    else:
        converter.convert_model(source, output, type, name=label_of(name, source), private=private)
    return output


def locate(model: StrPath, role: Role, choices: Sequence[str] = (), *, weights: bool = True) -> Path:
    """A Hugging Face folder, or a model's first GGUF file.

    `choices` are the kinds of file to take from a repository, best first; by default they suit the role.
    Without `weights`, a model that has not been downloaded comes as a preview, which has only its headers.
    """
    if not os.fspath(model):
        raise ValueError("the model's name is empty")
    choices = choices or _CHOICES[role]
    if found := on_hub(model, choices):
        if found.downloaded:
            return found.downloaded
        if not weights:
            return _preview(found)
        if model != DEFAULT_TARGET:
            _check_preview(found, role)
        return hub.download(found)
    path = Path(os.path.expanduser(model))
    if not os.path.exists(path):
        raise FileNotFoundError(f"no such model file or folder: {path}")
    if path.is_dir():
        return _model_in(path, choices)
    if not path.is_file():
        raise ModelError(f"{path} is not a regular file or a folder")
    if _is_checkpoint_file(path):
        return path.parent
    if path.suffix == ".safetensors":
        raise ModelError(f"{path} holds only weights; name a folder with model.safetensors and config.json")
    if not (first := parts(path)[0]).is_file():
        raise FileNotFoundError(f"{first} is missing: it is the model's first part")
    return first


def on_hub(model: StrPath, choices: Sequence[str]) -> hub.HubModel | None:
    """None for a local path, which wins over a hub name."""
    is_remote = isinstance(model, str) and hub.is_name(model) and not os.path.exists(model)
    return hub.find(str(model), choices) if is_remote else None


def _preview(model: hub.HubModel) -> Path:
    if model.is_pickle:
        raise ModelError(
            f"{model.repo} keeps its weights in a pickle, which can only be read whole; "
            f"get it first with `hf download {model.repo}`"
        )
    return hub.preview(model)


def _check_preview(model: hub.HubModel, role: Role) -> None:
    """Refuses a model by its settings and shapes, before its weights are downloaded."""
    from pydflash.formats import reader

    with hub.showing_previews():
        path = hub.preview(model)
        if role == "any" and adapter.is_adapter(path):
            return
        if path.is_dir():
            # Of a pickled checkpoint, only the settings that are read before the weights can be checked.
            with suppress(FileNotFoundError) if model.is_pickle else nullcontext():
                if reader.read_if_supported(path, role) is None:
                    converter.check_settings(path)
        elif role == "target":
            _try_target(path)
        else:
            checked_header(path, role)


def _refuse_overwriting(model: Path, output: Path) -> None:
    """A checkpoint's folder may hold conversions of it. All its other files count as the model's."""
    files = [file for file in model.iterdir() if file.suffix != ".gguf"] if model.is_dir() else parts(model)
    if output.exists() and any(file.exists() and file.samefile(output) for file in files):
        raise ValueError(f"the output {output} would overwrite a file of {model}; name another file")
    if output.parent.samefile(model) and _is_checkpoint_file(output):
        raise ValueError(f"the output {output} would be taken for a file of {model}; end its name in .gguf")


def _is_checkpoint_file(path: Path) -> bool:
    return any(map(path.match, _CHECKPOINT_FILES)) and path.suffix != ".gguf"


def _try_target(path: Path) -> None:
    def check() -> None:
        checked_header(path, "target")
        if problem := probe_load(path, extension):
            raise ModelError(f"{path}: {problem}")

    extension = Path(_native.__file__)
    check_once(check, path, extension)


def _model_in(folder: Path, choices: Sequence[str]) -> Path:
    """The folder if it is a checkpoint, else its one GGUF file of the first of `choices` that it has."""
    files = repository.listing(folder)
    groups = repository.gguf_groups(files)
    groups["gguf"] = [file for kind in repository.SIDECARS for file in groups[kind]]
    models = next((groups[kind] for kind in choices if groups.get(kind)), None)
    if not models or repository.checkpoint_files(files):
        return folder
    if len(models) > 1:
        raise ModelError(f"{folder} holds several models; name one of {', '.join(models)}")
    return locate(folder / models[0], "any")


def label_of(model: StrPath, source: Path) -> str:
    """The last part of a model's path or hub name."""
    return Path(os.path.abspath(source if os.path.exists(model) else model)).name


def _converted(
    model: StrPath, source: Path, role: Role, type: str | None, target: Path | None = None
) -> Path:
    label = label_of(model, source)
    variant = f"{role} {type}" + (f" for {target_depth(target)} layers" if target else "")
    rounded = f", quantised to {type.upper()}" if type else ""

    def build(output: Path) -> None:
        from pydflash.formats import reader, writer

        contents, private = reader.read_if_supported(source, role, target), not is_public(source)
        print(f"converting {label} into {output.parent}{rounded}", file=sys.stderr)
        if contents:
            writer.write_gguf(contents, output, type, private=private)
        else:
            converter.convert_model(source, output, type, name=label, private=private)

    return cached(source, f"{label}-{type.upper()}" if type else label, variant, build)
