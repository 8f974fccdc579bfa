"""Finds and loads the extension."""

import ctypes
import importlib
import os
import sys
from importlib.machinery import PathFinder

_NAME = "pydflash._native"


def _import_extension() -> None:
    try:
        importlib.import_module(_NAME)
    except ModuleNotFoundError as error:
        # In a checkout, the source shadows the installed package, which has the compiled part.
        folders = [os.path.join(entry, "pydflash") for entry in sys.path]
        installed = next((folder for folder in folders if PathFinder.find_spec(_NAME, [folder])), None)
        if installed is None:
            raise ImportError(
                "pydflash's extension is not built; run `pip install .` in its source"
            ) from error
        sys.modules["pydflash"].__path__.append(installed)
        importlib.import_module(_NAME)


# The extension must find its own ggml even where the process has made another one global.
_flags = sys.getdlopenflags()
if hasattr(ctypes.CDLL(None), "ggml_init"):
    sys.setdlopenflags(_flags | getattr(os, "RTLD_DEEPBIND", 0))
try:
    _import_extension()
finally:
    sys.setdlopenflags(_flags)
