"""Calls the pinned llama.cpp's converters, in a child process, for what our small converter does not take."""

import os
import signal
import subprocess
import sys
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from pydflash import _native
from pydflash.errors import ModelError
from pydflash.formats.cache import temporary_folder
from pydflash.formats.files import naming, refuse_placeholder, state, written_whole

TYPES = ("f32", "f16", "bf16", "q8_0")
PACKAGES = ("torch", "transformers", "sentencepiece")

_SCRIPTS = Path(_native.__file__).resolve().with_name("llama.cpp")
_CHILD = Path(__file__).with_name("converter_child.py")


class UnsupportedError(ModelError):
    """Our small converter does not take this checkpoint, but llama.cpp's may."""


def require(source: Path, reason: object) -> None:
    """Raises if the `convert` extra is missing. `reason` says why `source` needs it."""
    if missing := [name for name in PACKAGES if find_spec(name) is None]:
        raise ModelError(
            f"{source}: {str(reason).removeprefix(f'{source}: ')}; llama.cpp's converter needs "
            f"{', '.join(missing)}: run pip install '.[convert]' in pydflash's source folder"
        )


def convert_model(
    folder: Path, output: Path, type: str | None, *, name: str, private: bool, mmproj: bool = False
) -> None:
    """Writes a checkpoint's language model, or its projector. With no `type`, the converter chooses one."""
    flags = [f"--model-name={name}", *(["--mmproj"] if mmproj else [])]
    _check_files(folder)
    with written_whole(output, private=private) as partial:
        _run("convert_hf_to_gguf.py", folder, partial, type, *flags)


def convert_adapter(folder: Path, base: Path, output: Path, type: str, *, private: bool) -> None:
    """Writes a PEFT adapter. `base` is a folder with the config.json of the model that it was trained on."""
    with written_whole(output, private=private) as partial:
        _run("convert_lora_to_gguf.py", folder, partial, type, f"--base={base.absolute()}")


def check_settings(folder: Path) -> None:
    """Raises if the converter refuses a checkpoint's architecture, settings or tokenizer."""
    with tempfile.NamedTemporaryFile() as file:
        _run("convert_hf_to_gguf.py", folder, Path(file.name), "f16", "--vocab-only")


def skeleton(folder: Path) -> Path:
    """The converted file, with a hole in place of its weights. It lasts as long as the process."""
    return _skeleton(folder, tuple(state(folder)))


@cache
def _skeleton(folder: Path, folder_state: object) -> Path:
    _check_files(folder)
    file = Path(tempfile.mkdtemp(dir=temporary_folder()), "skeleton.gguf")
    _run("convert_hf_to_gguf.py", folder, file, None, weights=False)
    return file


def _run(
    script: str, folder: Path, output: Path, type: str | None, *flags: str, weights: bool = True
) -> None:
    if type not in (*TYPES, None):
        raise ValueError(
            f"{folder} needs llama.cpp's converter, which writes {', '.join(TYPES)}, but not {type}; "
            "write bf16, and give that file to llama-quantize"
        )
    # The child gets no model from the hub, and unpickles nothing but tensors.
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}
    environment.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
    with tempfile.TemporaryDirectory(prefix="pydflash-") as scratch:
        # The converter takes its output's name for a template, and may write other files beside it.
        (link := Path(scratch, "model.gguf")).symlink_to(output.absolute())
        command = [sys.executable, "-P", str(_CHILD), "weights" if weights else "skeleton"]
        command += [str(_SCRIPTS / script), str(folder.absolute()), f"--outfile={link}"]
        command += [f"--outtype={type or 'auto'}", *flags]
        shows_progress = os.environ.get("PYDFLASH_VERBOSE") or os.isatty(2)
        child = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=None if shows_progress else subprocess.DEVNULL,
            env=environment,
        )
    if status := child.returncode:
        ending = signal.strsignal(-status) if status < 0 else f"status {status}"
        cause = " ".join(child.stdout.decode(errors="replace").split()) or ending
        raise ModelError(f"{folder}: llama.cpp's converter failed: {cause}")


def _check_files(folder: Path) -> None:
    """The converter would write a model without tensors, or take a Git LFS pointer for a damaged file."""
    from pydflash.formats.checkpoint import weight_files

    with naming(folder):
        for file in *weight_files(folder), *folder.glob("tokenizer.*"):
            refuse_placeholder(file)
