"""A run's working folder: what it was started with, its corpus as tokens, and its checkpoint.

Every file states its format version, and is replaced whole. None is a pickle.
"""

import errno
import fcntl
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from pydflash.errors import BadValueError
from pydflash.formats.files import written_whole
from pydflash.train.batches import Chat
from pydflash.train.model import Shape

FORMAT_VERSION = 1


@dataclass
class Progress:
    """How far the training has come. Scores are held-out tokens a round."""

    first_score: float
    best_score: float
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0


@dataclass
class Record:
    """The contents of run.json."""

    inputs: dict[str, Any]
    """All that the corpus and the drafter's first weights depend on."""
    outputs: list[str]
    """The paths that this run has claimed, and so may write again."""
    corpus_seconds: float = 0.0
    corpus_done: bool = False


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._checkpoint, self._record = path / "checkpoint.safetensors", path / "run.json"

    def claimed(self, output: Path) -> bool:
        return self._record.exists() and self._relative(output) in self._read_record().outputs

    def open(self, inputs: dict[str, Any], outputs: Sequence[Path]) -> None:
        """Makes the folder or goes on with it, and keeps other runs out until `close`."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)  # It may hold a user's chats.
        self._lock = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BadValueError(f"another run is using {self.path}") from None
            for partial in self.path.glob("*.partial"):  # of a run that was killed
                partial.unlink()
            has_work = self._corpus_files() or self._checkpoint.exists()
            self.record = self._read_record() if has_work else Record(inputs, [])
            self.record.corpus_done &= bool(self._corpus_files())
            if changed := [name for name in inputs if inputs[name] != self.record.inputs.get(name)]:
                raise BadValueError(
                    f"{self.path} holds a run that differs in: {', '.join(changed)}. "
                    "To start anew, name another output, or delete that folder and its drafter"
                )
            self.record.outputs = sorted({*self.record.outputs, *map(self._relative, outputs)})
            self.save_record()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._lock)

    def save_record(self) -> None:
        with written_whole(self._record, private=True) as file:
            file.write_text(
                json.dumps({"format_version": FORMAT_VERSION} | asdict(self.record), indent=2) + "\n"
            )

    def add_chats(self, chats: Sequence[Chat]) -> None:
        if chats:
            columns = {
                "numbers": np.array([chat.number for chat in chats]),
                "lengths": np.array([len(chat.tokens) for chat in chats]),
                "tokens": np.concatenate([chat.tokens for chat in chats]),
                "in_answer": np.concatenate([chat.in_answer for chat in chats]),
            }
            path = self.path / f"chats-{min(columns['numbers']):09}.safetensors"
            _save(path, {name: torch.from_numpy(column) for name, column in columns.items()}, {})

    def drop_corpus(self) -> None:
        for path in self._corpus_files():
            path.unlink()

    def chats(self) -> list[Chat]:
        """In the order of their numbers."""
        chats: list[Chat] = []
        for path in self._corpus_files():
            _header(path)
            columns = {name: column.numpy() for name, column in load_file(path).items()}
            ends = np.cumsum(columns["lengths"])[:-1]
            parts = (np.split(columns[name], ends) for name in ("tokens", "in_answer"))
            chats += map(Chat, columns["numbers"].tolist(), *parts)
        return sorted(chats, key=lambda chat: chat.number)

    def save_checkpoint(self, shape: Shape, progress: Progress, tensors: dict[str, torch.Tensor]) -> None:
        _save(self._checkpoint, tensors, {"shape": asdict(shape), "progress": asdict(progress)})

    def checkpoint_shape(self) -> Shape | None:
        return Shape(**_header(self._checkpoint)["shape"]) if self._checkpoint.exists() else None

    def load_checkpoint(self) -> tuple[Progress, dict[str, torch.Tensor]] | None:
        if not self._checkpoint.exists():
            return None
        return Progress(**_header(self._checkpoint)["progress"]), load_file(self._checkpoint)

    def _read_record(self) -> Record:
        try:
            values = dict(json.loads(self._record.read_bytes()))
            version = values.pop("format_version")
            record = Record(**values) if version == FORMAT_VERSION else None
        except (ValueError, TypeError, KeyError) as error:
            raise BadValueError(f"{self._record} is damaged: {error}") from None
        if record is None:
            raise _newer(self._record, version)
        return record

    def _corpus_files(self) -> list[Path]:
        return sorted(self.path.glob("chats-*.safetensors"))

    def _relative(self, output: Path) -> str:
        return os.path.relpath(output.resolve(), self.path.resolve())


def _save(path: Path, tensors: dict[str, torch.Tensor], header: dict[str, Any]) -> None:
    with written_whole(path, private=True) as file:
        try:
            save_file(tensors, file, {"pydflash": json.dumps({"format_version": FORMAT_VERSION} | header)})
        except SafetensorError as error:
            raise OSError(errno.EIO, str(error), str(path)) from None


def _header(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            header = dict(json.loads(file.metadata()["pydflash"]))
        version = header["format_version"]
    except (SafetensorError, ValueError, TypeError, KeyError) as error:
        raise BadValueError(f"{path} is damaged; delete it to go on without it: {error}") from None
    if version != FORMAT_VERSION:
        raise _newer(path, version)
    return header


def _newer(path: Path, version: object) -> BadValueError:
    return BadValueError(f"{path} has format version {version}, which needs a newer pydflash")
