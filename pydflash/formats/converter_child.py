"""Runs one of llama.cpp's converters so that it cannot run a checkpoint's code.

Usage: converter_child.py weights|skeleton SCRIPT ARGUMENT...

Standard output gets the cause of a failure, and nothing else. This file imports nothing of pydflash, since
the converters need the `gguf` package of their own version.
"""

import logging
import os
import runpy
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

_HAS_CODE = "its tokenizer needs Python code from the checkpoint, which pydflash never runs; use a GGUF file"


def _forbid_checkpoint_code() -> None:
    """For some architectures the converter passes `trust_remote_code=True` without asking."""
    from transformers import AutoTokenizer, dynamic_module_utils

    load = AutoTokenizer.from_pretrained

    def load_without_code(*args: Any, **keywords: Any) -> Any:
        try:
            return load(*args, **keywords | {"trust_remote_code": False})
        except ValueError as error:
            if "trust_remote_code" in str(error):
                refuse()
            raise

    def refuse(*args: Any, **keywords: Any) -> NoReturn:
        raise SystemExit(_HAS_CODE)  # The converter would catch an Exception, and try another tokenizer.

    AutoTokenizer.from_pretrained = load_without_code
    # Every class of transformers fetches a checkpoint's modules through this function.
    dynamic_module_utils.get_cached_module_file = refuse


def _leave_out_weights() -> None:
    """The converter's tensors are lazy, so those that are not written are not read either."""
    import gguf

    def write_hole(writer: gguf.GGUFWriter, *, progress: bool = False) -> None:
        writer.write_ti_data_to_file()
        for file, tensors in zip(writer.fout or [], writer.tensors, strict=True):
            sizes = [file.tell(), *(tensor.nbytes for tensor in tensors.values())]
            file.truncate(sum(size + -size % writer.data_alignment for size in sizes))

    gguf.GGUFWriter.write_tensors_to_file = write_hole  # type: ignore[method-assign, assignment]


def _main(mode: str, script: str, *arguments: str) -> int:
    # The converter logs some of its reasons as errors, and then exits with no message.
    errors = logging.StreamHandler(sys.stdout)
    errors.setLevel(logging.ERROR)
    log = [logging.StreamHandler()] if os.environ.get("PYDFLASH_VERBOSE") else []
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[errors, *log])
    folder = Path(script).parent
    sys.path[:0] = [str(folder), str(folder / "gguf-py")]
    sys.argv = [script, *arguments]
    try:
        with redirect_stdout(sys.stderr):
            _forbid_checkpoint_code()
            if mode == "skeleton":
                _leave_out_weights()
            runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code)
        return int(bool(stop.code))
    except KeyboardInterrupt:
        return 1
    except Exception as error:
        logging.info("Where it failed:", exc_info=True)
        # A bare assert has no message, but its line shows what was expected.
        print(f"{type(error).__name__}: {str(error) or traceback.extract_tb(error.__traceback__)[-1].line}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
