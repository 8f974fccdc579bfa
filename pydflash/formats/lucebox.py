"""Drafters in Lucebox's dialect of GGUF."""

from pathlib import Path

from pydflash.formats import gguf_file
from pydflash.formats.model import naming

ARCHITECTURES = ("qwen35-dflash-draft", "dflash-draft", "gemma4-dflash-draft")


def is_lucebox(path: Path) -> bool:
    with naming(path):
        return gguf_file.read_architecture(path) in ARCHITECTURES
