"""From what a user names to a GGUF file. Conversion code is imported only when there is work for it."""

import os
import sys
from pathlib import Path

from pydflash import _native
from pydflash.errors import ModelError
from pydflash.formats import hub
from pydflash.formats.cache import cached, check_once
from pydflash.formats.check import DRAFTERS, LUCEBOX, Role, checked_header, leaves_layers_open, target_depth
from pydflash.formats.files import parts
from pydflash.formats.trial import trial_load

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_k", "q5_k", "q6_k")

StrPath = str | os.PathLike[str]

_CHECKPOINT_FILES = ("config.json", "model*.safetensors*", "pytorch_model*.bin*")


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
        path = _converted(model, path, "target", "q8_0" if model == DEFAULT_TARGET else None)
    _try_target(path)
    return path


def resolve_draft(model: StrPath | None, *, target: StrPath | None = None) -> Path:
    """The GGUF file of a drafter, given as a file, a folder, `repo[:quant]`, or None for the bundled one.

    `target` is needed only for a drafter whose file leaves its feature layers to the target's depth.
    """
    if model is None:
        return bundled_drafter()
    if model == DEFAULT_TARGET:
        return resolve_target(model)
    path = locate(model, "drafter")
    if not needs_converting(path, "drafter"):
        return path
    needs_target = path.is_file() and leaves_layers_open(checked_header(path, "drafter"))
    return _converted(
        model, path, "drafter", None, locate(target, "target") if target and needs_target else None
    )


def resolve_mtp(target: StrPath | None) -> Path:
    """The file with a target's MTP layer: its own, or else an `mtp-*.gguf` of its repository or folder."""
    path = resolve_target(target)
    if any(".nextn." in name for name in checked_header(path, "target").tensors):
        return path
    if isinstance(target, str) and hub.is_name(target) and not os.path.exists(target):
        if beside := hub.fetch_mtp(target):
            return locate(beside, "drafter")
    elif len(found := {parts(file)[0] for file in path.parent.glob("mtp-*.gguf")}) == 1:
        return locate(found.pop(), "drafter")
    raise ModelError(f"{path} has no MTP layer; name the file that holds it with -md or draft=")


def needs_converting(path: Path, role: Role) -> bool:
    """Native code reads llama.cpp's models from any GGUF, and its own from a single one in that dialect."""
    if path.is_dir() or role == "target":
        return path.is_dir()
    architecture = checked_header(path, role).architecture
    return architecture in LUCEBOX or (architecture in DRAFTERS and len(parts(path)) > 1)


def try_drafter(target: Path, draft: Path) -> None:
    """A drafter that llama.cpp loads gets a trial load too, beside its target. Both are GGUF files."""

    def check() -> None:
        if problem := trial_load(target, extension, draft):
            raise ModelError(f"{draft}: {problem}")

    extension = Path(_native.__file__)
    if checked_header(draft, "drafter").architecture not in DRAFTERS:
        check_once(check, target, draft, extension)


def convert(source: StrPath, output: StrPath, *, type: str = "q8_0", target: StrPath | None = None) -> Path:
    """Write a drafter, or a Llama or Qwen3 target, as a GGUF file whose matrices have the given type.

    `target` gives a drafter its target's tokenizer, without which llama.cpp will not load it.
    """
    from pydflash.formats import reader, writer

    if str(type).lower() not in TYPES:
        raise ValueError(f"type must be one of {', '.join(TYPES)}, not {type!r}")
    output = Path(os.path.expanduser(output))
    if output.exists() and not output.is_file():
        raise ValueError(f"the output {output} is a folder or a device; name a file")
    if not output.parent.is_dir():
        raise FileNotFoundError(f"the output's folder {output.parent} does not exist")
    source = locate(source, "any")
    _refuse_overwriting(source, output)
    if target is not None:
        target = locate(target, "tokenizer")
        _refuse_overwriting(target, output)
    model = reader.read_model(source, "any", target)
    if target is not None:
        reader.add_tokenizer(model, target)
    writer.write_gguf(model, output, type)
    return output


def locate(model: StrPath, role: Role) -> Path:
    """A Hugging Face folder, or a model's first GGUF file."""
    if not os.fspath(model):
        raise ValueError("the model's name is empty")
    path = Path(os.path.expanduser(model))
    if not os.path.exists(path):
        if isinstance(model, str) and hub.is_name(model):
            return hub.fetch(model, role)
        raise FileNotFoundError(f"no such model file or folder: {path}")
    if path.is_dir():
        return _model_in(path)
    if not path.is_file():
        raise ModelError(f"{path} is not a regular file or a folder")
    if _is_checkpoint_file(path):
        return path.parent
    if path.suffix == ".safetensors":
        raise ModelError(f"{path} holds only weights; name a folder with model.safetensors and config.json")
    if not (first := parts(path)[0]).is_file():
        raise FileNotFoundError(f"{first} is missing: it is the model's first part")
    return first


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
        if problem := trial_load(path, extension):
            raise ModelError(f"{path}: {problem}")

    extension = Path(_native.__file__)
    check_once(check, path, extension)


def _model_in(folder: Path) -> Path:
    """The folder if it is a checkpoint, else the one GGUF model in it."""
    files = [file.name for file in folder.iterdir() if file.is_file()]
    models = sorted({parts(folder / name)[0] for name in hub.gguf_models(files)})
    if not models or hub.checkpoint_files(files, "any"):
        return folder
    if len(models) > 1:
        raise ModelError(f"{folder} holds several models; name one of {', '.join(m.name for m in models)}")
    return locate(models[0], "any")


def _converted(
    model: StrPath, source: Path, role: Role, type: str | None, target: Path | None = None
) -> Path:
    label = Path(os.path.abspath(source if os.path.exists(model) else model)).name
    variant = f"{role} {type}" + (f" for {target_depth(target)} layers" if target else "")
    rounded = f", quantised to {type.upper()}" if type else ""

    def build(output: Path) -> None:
        from pydflash.formats import reader, writer

        contents = reader.read_model(source, role, target)
        print(f"converting {label} into {output.parent}{rounded}", file=sys.stderr)
        writer.write_gguf(contents, output, type)

    return cached(source, f"{label}-{type.upper()}" if type else label, variant, build)
