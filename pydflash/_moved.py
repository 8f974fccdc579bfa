"""The names that modules had in version 0.1. Imports and pickles that use them get today's module."""

import importlib
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "pydflash.arctic": "pydflash.heads.arctic",
    "pydflash.arguments": "pydflash.core.arguments",
    "pydflash.backbone": "pydflash.heads.backbone",
    "pydflash.chat": "pydflash.generation.chat",
    "pydflash.cli.console": "pydflash.terminal.console",
    "pydflash.cli.flags": "pydflash.terminal.flags",
    "pydflash.cli.foreign": "pydflash.terminal.foreign",
    "pydflash.cli.parser": "pydflash.terminal.parser",
    "pydflash.cli.values": "pydflash.terminal.values",
    "pydflash.drafters": "pydflash.generation.drafters",
    "pydflash.formats.arctic": "pydflash.formats.kinds.arctic",
    "pydflash.frameworks": "pydflash.arrays.frameworks",
    "pydflash.generator": "pydflash.generation.generator",
    "pydflash.hardware": "pydflash.core.hardware",
    "pydflash.head": "pydflash.heads.head",
    "pydflash.markov": "pydflash.heads.markov",
    "pydflash.options": "pydflash.generation.options",
    "pydflash.results": "pydflash.generation.results",
    "pydflash.schema": "pydflash.generation.schema",
    "pydflash.selector": "pydflash.heads.selector",
    "pydflash.text": "pydflash.core.text",
    "pydflash.tokenizer": "pydflash.generation.tokenizer",
    "pydflash.tree": "pydflash.heads.tree",
}


class _Alias(Loader):
    """An import hook that finds and loads the old names alone."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])


def moved_module(name: str) -> ModuleType:
    """The package's `__getattr__`, so that `pydflash.selector` needs no import of its own."""
    if f"pydflash.{name}" not in _MOVED:
        raise AttributeError(f"module 'pydflash' has no attribute {name!r}")
    return importlib.import_module(f"pydflash.{name}")


# First, so that a stale file of an older install cannot answer for an old name.
sys.meta_path.insert(0, _Alias())
