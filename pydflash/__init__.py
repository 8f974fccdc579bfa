"""Lossless speculative decoding for llama.cpp's models, and the fused heads that draft for it."""

from pydflash import _loader  # noqa: F401  It must come first.
from pydflash._native import MAX_CACHED_GRAPHS
from pydflash.arctic import ArcticSpeculator
from pydflash.arrays import Quantized, quantize
from pydflash.errors import DraftWarning, ModelError
from pydflash.generator import Generator, GeneratorInfo
from pydflash.hardware import Device, build_info, devices, gpu_problem
from pydflash.head import Head, Shard
from pydflash.markov import MarkovChain, MarkovSteps
from pydflash.options import Options
from pydflash.results import Chunk, Output, Request, Stats, TokenLogprobs
from pydflash.selector import SampledChains, Selector, SelectorScores
from pydflash.tree import Tree, TreeIndices, TreeScores, build_tree, reconstruct_indices_from_tree_mask

__version__ = "0.1.0"

__all__ = [
    "MAX_CACHED_GRAPHS",
    "ArcticSpeculator",
    "Chunk",
    "Device",
    "DraftWarning",
    "Generator",
    "GeneratorInfo",
    "Head",
    "MarkovChain",
    "MarkovSteps",
    "ModelError",
    "Options",
    "Output",
    "Quantized",
    "Request",
    "SampledChains",
    "Selector",
    "SelectorScores",
    "Shard",
    "Stats",
    "TokenLogprobs",
    "Tree",
    "TreeIndices",
    "TreeScores",
    "build_info",
    "build_tree",
    "devices",
    "gpu_problem",
    "quantize",
    "reconstruct_indices_from_tree_mask",
]
