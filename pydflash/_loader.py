"""Loads the extension so that it finds its own ggml, even where the process has made another one global."""

import ctypes
import importlib
import os
import sys

_flags = sys.getdlopenflags()
if hasattr(ctypes.CDLL(None), "ggml_init"):
    sys.setdlopenflags(_flags | getattr(os, "RTLD_DEEPBIND", 0))
try:
    importlib.import_module("pydflash._native")
except ModuleNotFoundError as error:
    raise ImportError(
        f"{os.path.dirname(__file__)} is pydflash's source, without the compiled extension. Run Python from "
        "another folder to use the installed package, or install this one with `pip install -e .`"
    ) from error
finally:
    sys.setdlopenflags(_flags)
