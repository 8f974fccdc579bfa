"""Lossless speculative decoding for llama.cpp's models, and the fused heads that draft for it."""

from pydflash import _loader  # noqa: F401  The loader must come first.
from pydflash._native import MAX_CACHED_GRAPHS
from pydflash._version import __version__ as __version__
from pydflash.arrays import Quantized, quantize
from pydflash.core.hardware import Device, build_info, devices, gpu_problem
from pydflash.errors import DraftWarning, ModelError
from pydflash.generation.chat.conversation import ChatOptions
from pydflash.generation.chat.replies import ChatChunk, ChatReply, ToolCall, ToolCallDelta
from pydflash.generation.generator import Generator
from pydflash.generation.info import CacheUsage, GeneratorInfo
from pydflash.generation.options import Options
from pydflash.generation.results import (
    Chunk,
    Output,
    PromptProgress,
    Request,
    SourceStats,
    Stats,
    TokenLogprobs,
)
from pydflash.generation.saved_conversations import ConversationFile
from pydflash.generation.scores import Score
from pydflash.heads.arctic import ArcticSpeculator
from pydflash.heads.backbone import Backbone
from pydflash.heads.head import Head, Shard
from pydflash.heads.markov import MarkovChain, MarkovSteps
from pydflash.heads.selector import SampledChains, Selector, SelectorScores
from pydflash.heads.tree import Tree, TreeIndices, TreeScores, build_tree, reconstruct_indices_from_tree_mask
from pydflash.heads.verify import Verified, accept, verify

__all__ = [
    "MAX_CACHED_GRAPHS",
    "ArcticSpeculator",
    "Backbone",
    "CacheUsage",
    "ChatChunk",
    "ChatOptions",
    "ChatReply",
    "Chunk",
    "ConversationFile",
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
    "PromptProgress",
    "Quantized",
    "Request",
    "SampledChains",
    "Score",
    "Selector",
    "SelectorScores",
    "Shard",
    "SourceStats",
    "Stats",
    "TokenLogprobs",
    "ToolCall",
    "ToolCallDelta",
    "Tree",
    "TreeIndices",
    "TreeScores",
    "Verified",
    "accept",
    "build_info",
    "build_tree",
    "devices",
    "gpu_problem",
    "quantize",
    "reconstruct_indices_from_tree_mask",
    "verify",
]
