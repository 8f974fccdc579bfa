"""Lossless speculative decoding for llama.cpp's models."""

from pydflash.errors import DraftWarning, ModelError

__all__ = ["DraftWarning", "ModelError"]
