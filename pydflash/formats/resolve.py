"""From what a user names to a GGUF file. Conversion code is imported only when there is work for it."""

import os
from pathlib import Path

from pydflash.errors import ModelError
from pydflash.formats import hub
from pydflash.formats.cache import cached

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_k", "q5_k", "q6_k")

StrPath = str | os.PathLike[str]


def bundled_drafter() -> Path:
    """The DFlash2 drafter for `DEFAULT_TARGET` that ships in the package."""
    return Path(__file__).parents[1] / "data" / "smollm2-135m-dflash2-q8_0.gguf"


def resolve_target(model: StrPath | None) -> Path:
    """The GGUF file of a target, given as a file, a folder, `repo[:quant]`, or None for the default."""
    model = DEFAULT_TARGET if model is None else model
    source = _locate(model, "target")
    if not source.is_dir():
        return source
    return _converted(model, source, "target", "q8_0" if model == DEFAULT_TARGET else None)


def resolve_draft(model: StrPath | None) -> Path:
    """The GGUF file of a drafter, given as a file, a folder, `repo[:quant]`, or None for the bundled one."""
    if model is None:
        return bundled_drafter()
    from pydflash.formats.lucebox import is_lucebox

    source = _locate(model, "drafter")
    if not source.is_dir() and not is_lucebox(source):
        return source
    return _converted(model, source, "drafter", None)


def convert(source: StrPath, output: StrPath, *, type: str = "q8_0", target: StrPath | None = None) -> Path:
    """Write a drafter, or a Llama or Qwen3 target, as a GGUF file whose matrices have the given type.

    `target` gives a drafter its target's tokenizer, without which llama.cpp will not load it.
    """
    from pydflash.formats import reader, writer

    if str(type).lower() not in TYPES:
        raise ValueError(f"type must be one of {', '.join(TYPES)}, not {type!r}")
    output = Path(output).expanduser()
    if output.is_dir():
        raise ValueError(f"the output {output} is a folder; name a file")
    if not output.parent.is_dir():
        raise FileNotFoundError(f"the output's folder {output.parent} does not exist")
    model = reader.read_model(_locate(source, "any"))
    if target is not None:
        reader.add_tokenizer(model, _locate(target, "tokenizer"))
    writer.write_gguf(model, output, type)
    return output


def _locate(model: StrPath, role: hub.Role) -> Path:
    path = Path(model).expanduser()
    if not os.fspath(model):
        raise ValueError("the model's name is empty")
    if not path.exists():
        if isinstance(model, str) and hub.is_name(model):
            return hub.fetch(model, role)
        raise FileNotFoundError(f"no such model file or folder: {path}")
    if not path.is_dir() and not path.is_file():
        raise ModelError(f"{path} is not a regular file or a folder")
    if path.suffix == ".safetensors":
        raise ModelError(f"{path} holds only weights; name the folder that has it and config.json")
    return path


def _converted(model: StrPath, source: Path, role: hub.Role, type: str | None) -> Path:
    def build(output: Path) -> None:
        from pydflash.formats import reader, writer

        writer.write_gguf(reader.read_model(source, role), output, type)

    return cached(source, Path(model).absolute().stem, f"{role} {type}", build)
