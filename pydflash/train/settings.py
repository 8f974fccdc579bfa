"""The options of a training run."""

import math
from dataclasses import dataclass

from pydflash.core.arguments import whole_number
from pydflash.errors import BadTypeError, BadValueError
from pydflash.formats import TYPES
from pydflash.formats.resolve import StrPath

_INTEGER_RANGES = {
    "steps": (1, 10**9),
    "chats": (0, 10**9),
    "n_threads": (1, 1024),
    "n_ctx": (64, 1 << 17),
    "batch_size": (64, 1 << 20),
    "layers": (1, 32),
    "ffn_size": (32, 1 << 17),
    "selector_rank": (1, 1024),
    "block_size": (2, 64),
    "seed": (0, 2**31 - 1),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `train`. What is None is chosen from the target, the free memory and the time."""

    minutes: float | None = None
    """For the corpus and the training together. The default is 30."""
    steps: int | None = None
    """A number of optimizer steps, in place of a time."""
    prompts: StrPath | None = None
    """A file of prompts for the target to answer."""
    data: StrPath | None = None
    """A JSON Lines file of chats in OpenAI's shape."""
    chats: int | None = None
    """How many chats the target writes from the built-in openers."""
    start_from: StrPath | None = None
    """A DFlash or DFlash2 drafter to go on from."""
    export: StrPath | None = None
    """A folder that also gets the drafter, in the DFlash authors' format."""
    type: str = "q8_0"
    """Of the output's matrices."""

    device: str = "auto"
    n_threads: int | None = None
    memory: float | None = None
    """The GiB of the device to plan for, if not all that are free."""
    n_ctx: int | None = None
    """The most tokens of a chat."""
    batch_size: int | None = None
    """The tokens of a step, in each process."""
    learning_rate: float | None = None
    layers: int | None = None
    ffn_size: int | None = None
    selector_rank: int | None = None
    block_size: int | None = None
    seed: int = 0
    quiet: bool = False
    """Whether to print no progress on standard error."""

    def __post_init__(self) -> None:
        for name, (low, high) in _INTEGER_RANGES.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(value, name, low=low, high=high))
        for name in ("minutes", "memory", "learning_rate"):
            if not isinstance(value := getattr(self, name), int | float | None):
                raise BadTypeError(f"{name} must be a number, not {value!r}")
            if value is not None and not 0 < value < math.inf:
                raise BadValueError(f"{name} must be a finite number above 0, not {value}")
        if self.minutes and self.steps:
            raise BadValueError("give minutes or steps, not both")
        if str(self.type).lower() not in TYPES:
            raise BadValueError(f"type must be one of {', '.join(TYPES)}, not {self.type!r}")
        if self.chats == 0 and not self.has_user_text:
            raise BadValueError("chats is 0, so there is nothing to train on without prompts or data")

    @property
    def seconds(self) -> float:
        return 60 * (self.minutes or 30)

    @property
    def has_user_text(self) -> bool:
        return self.prompts is not None or self.data is not None
