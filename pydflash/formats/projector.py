"""Finds a vision model's projector (mmproj), the file that turns images into embeddings."""

import json
import sys
from pathlib import Path

from pydflash import _native
from pydflash.errors import ModelError
from pydflash.formats import converter, hub
from pydflash.formats.cache import cached, check_once
from pydflash.formats.files import is_public
from pydflash.formats.header import read_header
from pydflash.formats.probe import probe_load
from pydflash.formats.resolve import TARGET_CHOICES, StrPath, label_of, locate, on_hub


def resolve_projector(model: StrPath) -> Path:
    """The GGUF file of a projector, given as a file, a folder or a hub name. A checkpoint's is converted."""
    path = locate(model, "any", ("mmproj", "checkpoint"))
    return _converted(model, path) if path.is_dir() else path


def projector_beside(target: StrPath) -> Path | None:
    """The projector in a target's repository or checkpoint. As in llama.cpp, a local GGUF file has none."""
    found = on_hub(target, TARGET_CHOICES)
    if found and found.files[0].endswith(".gguf"):
        beside = hub.find_projector(found)
        return (beside.downloaded or hub.download(beside)) if beside else None
    path = locate(target, "target")
    return _converted(target, path) if _has_vision_tower(path) else None


def try_projector(target: Path, projector: Path) -> None:
    """Raises unless llama.cpp can load the projector, which it first does in a child process."""

    def check() -> None:
        if (architecture := read_header(projector).architecture) != "clip":
            raise ModelError(f"{projector} is not a projector: its architecture is {architecture}, not clip")
        if problem := probe_load(target, extension, projector=projector):
            raise ModelError(f"{projector}: {problem.removeprefix(f'{projector}: ')}")

    extension = Path(_native.__file__)
    check_once(check, target, projector, extension)


def _has_vision_tower(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and "vision_config" in json.loads(config.read_bytes())


def _converted(model: StrPath, folder: Path) -> Path:
    if not (folder / "config.json").is_file():
        raise ModelError(f"{folder} holds neither a checkpoint nor a GGUF file with mmproj in its name")
    label = label_of(model, folder)

    def build(output: Path) -> None:
        converter.require(folder, "its projector must be converted")
        print(f"converting the projector of {label} into {output.parent}", file=sys.stderr)
        # ggml has fast kernels for float16 on all devices, and on few for bfloat16.
        converter.convert_model(folder, output, "f16", name=label, private=not is_public(folder), mmproj=True)

    return cached(folder, f"mmproj-{label}", "projector", build)
