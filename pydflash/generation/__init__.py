"""Text generation: the generator, a request's options, and its results."""

from pydflash.generation.generator import Generator
from pydflash.generation.info import GeneratorInfo
from pydflash.generation.options import Options
from pydflash.generation.results import Chunk, Output, PromptProgress, Request, Stats, TokenLogprobs

__all__ = [
    "Chunk",
    "Generator",
    "GeneratorInfo",
    "Options",
    "Output",
    "PromptProgress",
    "Request",
    "Stats",
    "TokenLogprobs",
]
