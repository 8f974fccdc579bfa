"""A run's inputs and outputs, which are all checked before the work begins."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import torch

from pydflash import _native, formats
from pydflash.core.hardware import warn_of_unused_gpu
from pydflash.errors import BadValueError
from pydflash.formats.files import is_public, parts
from pydflash.formats.resolve import StrPath, locate
from pydflash.train.folder import Folder
from pydflash.train.settings import Settings
from pydflash.train.target import Target
from pydflash.train.user_text import read_entries


def choose_device(asked: str) -> str:
    """Under `torchrun`, each process takes the GPU of its local rank."""
    name = _native.find_device(asked).name
    warn_of_unused_gpu(asked, name)
    if name == "cpu":
        return name
    if not name.startswith("cuda:"):
        raise BadValueError(f"training runs on cpu or on a CUDA device, not on {name}")
    if not torch.cuda.is_available():
        raise BadValueError(f"this PyTorch cannot use {name}; install a build for CUDA, or pass -dev cpu")
    if asked in ("auto", "cuda") and "LOCAL_RANK" in os.environ:
        name = _native.find_device(f"cuda:{os.environ['LOCAL_RANK']}").name
    torch.cuda.set_device(name)
    return name


class Inputs:
    def __init__(self, target: StrPath | None, device: str, settings: Settings) -> None:
        self._settings = settings
        self.entries = read_entries(settings)
        self.target = Target(formats.resolve_target(target), device, settings.n_threads)
        self._sources = [self.target.path, *([locate(target, "target")] if target is not None else [])]
        self.start: Path | None = None
        """The GGUF file of the drafter to go on from."""
        if (drafter := settings.start_from) is not None:
            self.start = formats.resolve_draft(drafter, target=self.target.path, kinds=["dflash2", "dflash"])
            self._sources += [self.start, locate(drafter, "drafter")]
        texts = [path for path in (settings.prompts, settings.data) if path is not None]
        self._texts = [Path(os.path.expanduser(path)) for path in texts if path != "-"]
        piped = "-" in texts or not all(path.is_file() for path in self._texts)
        self.private = piped or not all(map(is_public, [*self._sources, *self._texts]))
        """A drafter can repeat what it has learned, so it is no more readable than its inputs."""

    def fingerprint(self, n_ctx: int, processes: int) -> dict[str, Any]:
        """By contents, so that a run may move to another folder or machine."""
        text = json.dumps([entry.content for entry in self.entries]).encode()
        return {
            "target": _digest(self.target.path),
            "the drafter to go on from": self.start and _digest(self.start),
            "prompts and data": hashlib.sha256(text).hexdigest(),
            "chats": self._settings.chats,
            "n_ctx": n_ctx,
            "seed": self._settings.seed,
            "processes": processes,
        }

    def check_outputs(self, output: Path, export: Path | None, folder: Folder) -> None:
        """An output may not be an input. It may exist only if this run has written it."""
        exported = [export / "config.json", export / "model.safetensors"] if export else []
        inputs = [file for source in [*self._sources, *self._texts] for file in _files(source)]
        for path, named in [(output, output), *((file, file.parent) for file in exported)]:
            if not named.parent.is_dir():
                raise FileNotFoundError(f"the folder {named.parent} does not exist")
            if not path.exists():
                continue
            if any(path.samefile(file) for file in inputs):
                raise BadValueError(f"the output {path} would overwrite an input; name another")
            if not path.is_file() or not folder.claimed(named):
                raise BadValueError(f"the output {path} exists already; name another, or delete it")
        if export and (export.is_file() or export.resolve() in (output.resolve(), folder.path.resolve())):
            raise BadValueError(f"export must name a folder of its own, not {export}")
        for place in [output.parent, *([export if export.exists() else export.parent] if export else [])]:
            if not os.access(place, os.W_OK):
                raise PermissionError(f"cannot write to the folder {place}")


def _files(source: Path) -> list[Path]:
    """A checkpoint's folder may hold GGUF files that are no part of it."""
    files = (
        [file for file in source.iterdir() if file.suffix != ".gguf"] if source.is_dir() else parts(source)
    )
    return [file for file in files if file.exists()]


def _digest(model: Path) -> list[str]:
    digests = []
    for path in parts(model):
        with open(path, "rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests
