"""Trains a DFlash2 drafter for a GGUF target. It needs PyTorch, which the extra `train` installs."""

from pydflash.train.run import Result, train
from pydflash.train.settings import Settings
from pydflash.train.speed import Speed

__all__ = ["Result", "Settings", "Speed", "train"]
