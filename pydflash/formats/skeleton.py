"""Lets native code inspect a model of any format, without converting its weights."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pydflash import _native
from pydflash.errors import ModelError
from pydflash.formats import converter, hub
from pydflash.formats.check import Role
from pydflash.formats.probe import probe_load
from pydflash.formats.resolve import (
    DEFAULT_TARGET,
    DEFAULT_TYPE,
    TARGET_CHOICES,
    StrPath,
    locate,
    needs_converting,
    on_hub,
    resolve_target,
)


def without_weights(model: StrPath, role: Role, choices: Sequence[str] = ()) -> Path:
    """The folder or file that would be loaded, or a preview of it if it has not been downloaded."""
    if model != DEFAULT_TARGET:
        return locate(model, role, choices, weights=False)
    if not (found := on_hub(model, TARGET_CHOICES)) or found.downloaded:
        return resolve_target(model)
    from pydflash.formats import reader, writer

    skeleton = (folder := hub.preview(found)).with_name(f"{folder.name}-{DEFAULT_TYPE.upper()}.gguf")
    writer.write_skeleton(reader.read_model(folder, "target"), skeleton, DEFAULT_TYPE)
    return skeleton


@contextmanager
def native_file(path: Path, role: Role, target: Path | None = None) -> Iterator[Path]:
    """A GGUF file with the model's keys and shapes: its own, or a temporary sparse one without weights.

    A target's file has passed its probe load.
    """
    if not needs_converting(path, role):
        yield resolve_target(path) if role == "target" else path
        return
    from pydflash.formats import reader, writer

    with tempfile.TemporaryDirectory(prefix="pydflash-") as folder:
        skeleton = Path(folder, "skeleton.gguf")
        if contents := reader.read_if_supported(path, role, target):
            writer.write_skeleton(contents, skeleton)
        else:
            skeleton = converter.skeleton(path)
        if role == "target" and (problem := probe_load(skeleton, Path(_native.__file__))):
            raise ModelError(f"{path}: {problem}")
        try:
            yield skeleton
        except ModelError as error:
            raise ModelError(str(error).replace(str(skeleton), str(path))) from None
