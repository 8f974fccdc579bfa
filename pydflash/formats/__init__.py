"""Turns the model files that people have into the one format that native code reads."""

from pydflash.formats.cache import cache_dir
from pydflash.formats.description import Description, describe
from pydflash.formats.pair import Fit, fit
from pydflash.formats.resolve import (
    DEFAULT_TARGET,
    TYPES,
    bundled_drafter,
    convert,
    resolve_adapter,
    resolve_draft,
    resolve_target,
)

__all__ = [
    "DEFAULT_TARGET",
    "TYPES",
    "Description",
    "Fit",
    "bundled_drafter",
    "cache_dir",
    "convert",
    "describe",
    "fit",
    "resolve_adapter",
    "resolve_draft",
    "resolve_target",
]
