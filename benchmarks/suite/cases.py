"""What can be raced. A case is a model, the flags that both sides get, and what is measured on them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import gguf

from pydflash.bench import pairs
from pydflash.bench.weights import TYPES

from .splits import Split

CLIENT_PROMPT, CLIENT_REPLY = 256, 128  # tokens
OWN_TOKENS = 16  # that follow a shared or restored prefix
DRAFTED = 7  # tokens a round
TINY_DIVISOR = 32  # of the token counts, with --tiny

MEASURES = """\
  prompt:N   to the first token of a new prompt of N tokens
  turn:N+M   the same for M more tokens after N cached ones
  round:N    a round after N tokens; random drafts are rejected, and without a drafter it is a plain step
  clients:K  for K clients at once, each with 256 tokens in and 128 out
  stall:N    the longest wait of a streaming client, while another's prompt of N tokens is read
  prefix:K+N for K clients at once to get a first token, whose prompts share their first N tokens;
             also the tokens that the server read for all of them
  restore:N  for a new server to restore N saved tokens from disk, and give the next turn's first token;
             also the time to read them as a prompt, to save them, and for the disk to deliver the file
  fill:K     for K clients at once to fill the context that the server has chosen, drafting the widest trees;
             also that context
  load       the checks of the first and the second load of a model, each in a new process
  chat       a token of the replies to every third prompt of -f, the prompts' time included"""


@dataclass(frozen=True)
class Measure:
    """One of `MEASURES`, or `rows:N` for a single pass, or a further figure that one of them gives."""

    kind: str
    sizes: tuple[int, ...] = ()

    @staticmethod
    def parse(text: str) -> "Measure":
        kind, _, sizes = text.partition(":")
        return Measure(kind, tuple(map(int, sizes.split("+"))) if sizes else ())

    @property
    def clients(self) -> int:
        return (
            self.sizes[0] if self.kind in ("clients", "prefix", "fill") else 2 if self.kind == "stall" else 1
        )

    @property
    def unit(self) -> str:
        return {"memory": "MiB", "file": "MiB", "read": "tokens", "context": "tokens"}.get(self.kind, "ms")

    def shrunk(self) -> "Measure":
        """Only counts of tokens shrink."""
        kept = {"clients": 1, "prefix": 1, "fill": 1, "rows": 1}.get(self.kind, 0)
        shorter = (-(-size // TINY_DIVISOR) for size in self.sizes[kept:])
        return replace(self, sizes=(*self.sizes[:kept], *shorter))

    def __str__(self) -> str:
        return f"{self.kind}:{'+'.join(map(str, self.sizes))}" if self.sizes else self.kind


Figures = Iterator[tuple[Measure, float]]


@dataclass(frozen=True)
class RandomModel:
    shape: str
    weights: str = "q4_k"
    layers: int | None = None
    tiny: bool = False
    even_routing: bool = False

    @property
    def sizes(self) -> pairs.Shape:
        shape = pairs.SHAPES[self.shape]
        if self.tiny:
            experts = {"experts": shape.experts // 4, "experts_used": shape.experts_used}
            return pairs.Shape(
                shape.architecture, 512, 64 * shape.experts_used or 256, 8, 2048, 2, 1, **experts
            )
        return replace(shape, num_hidden_layers=self.layers or shape.num_hidden_layers)

    def file_name(self, role: str) -> str:
        size = "tiny" if self.tiny else f"{self.sizes.num_hidden_layers}-layers"
        weights = f"{self.weights}-even" if self.even_routing else self.weights
        return f"{self.shape}-{size}-{weights if role == 'target' else role}.gguf"


@dataclass(frozen=True)
class Case:
    model: RandomModel | None  # None: the pair of -m and -md
    measures: tuple[Measure, ...]
    peer: Literal["llama-server", "llama-bench", "llama-batched-bench"] | None = "llama-server"
    drafts: bool = True
    flags: tuple[str, ...] = ()
    split: Split | None = None
    free_gib: int | None = None  # that are left of the GPU's memory

    @property
    def slots(self) -> int:
        return max(measure.clients for measure in self.measures)

    def shrunk(self) -> "Case":
        """With a tiny model and short prompts, to try the suite itself."""
        measures = (measure.shrunk() for measure in self.measures)
        return replace(
            self, model=self.model and replace(self.model, tiny=True), measures=tuple(measures), free_gib=None
        )


def measures(text: str) -> tuple[Measure, ...]:
    return tuple(map(Measure.parse, text.split()))


def _long_context(cache: str) -> Case:
    return Case(RandomModel("27b", layers=16), measures("round:100000"), flags=("-ctk", cache, "-ctv", cache))


def _small_card(slots: int) -> Case:
    model, flags = RandomModel("27b", "ud-q4_k_xl"), ("-ctk", "q4_0", "-ctv", "q4_0")
    return Case(model, measures(f"fill:{slots}"), None, flags=flags, free_gib=23)


_27B = measures("prompt:200 prompt:512 round:128 prompt:8192 turn:8192+200")
_WRITABLE = [
    type for type in TYPES if type != "f32" and type.upper() in gguf.GGMLQuantizationType.__members__
]

# Cases that share a model are neighbours, so that --discard writes each once.
MAIN = {
    "8b": Case(RandomModel("8b"), measures("prompt:512 round:128 prompt:2048 prompt:16384")),
    "8b-clients": Case(RandomModel("8b"), measures("clients:32"), "llama-batched-bench", drafts=False),
    "27b-ud-q4": Case(RandomModel("27b", "ud-q4_k_xl"), _27B),
    "27b-ud-q2": Case(RandomModel("27b", "ud-q2_k_xl"), _27B),
    "moe": Case(RandomModel("30b-a3b", layers=24), measures("prompt:512 round:128 prompt:4096")),
    "27b-clients": Case(RandomModel("27b"), measures("clients:8"), drafts=False),
    "long-q8_0": _long_context("q8_0"),
    "long-q4_0": _long_context("q4_0"),
    "long-f16": _long_context("f16"),
}
BY_TYPE = {
    type: Case(
        RandomModel("8b", type, 8), measures("rows:1 rows:8 rows:32 rows:200"), "llama-bench", drafts=False
    )
    for type in _WRITABLE
}
GEMMS = {
    f"gemm-{type}": Case(RandomModel("8b", type, 8), measures("gemm:2048"), None, drafts=False)
    for type in ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs")
}
FAMILIES = {
    name: Case(RandomModel(name), measures("round:128"))
    for name in ("gemma-4-26b", "glm-4.7-flash", "nemotron-3-nano")
}
CACHES = {
    "8b-prefix": Case(RandomModel("8b"), measures("prefix:4+20000")),
    "27b-prefix": Case(RandomModel("27b", layers=16), measures("prefix:4+20000")),
    "27b-restore": Case(RandomModel("27b"), measures("restore:32000")),
    "27b-fill-1": _small_card(1),
    "27b-fill-4": _small_card(4),
}
_SPLIT = measures("round:128 prompt:2048")
_6_GB = Split(cached_experts=0.37)  # of the 30B-A3B's
SPLITS = {
    "moe-split": Case(RandomModel("30b-a3b"), _SPLIT, drafts=False, split=_6_GB),
    "moe-split-even": Case(RandomModel("30b-a3b", even_routing=True), _SPLIT, drafts=False, split=_6_GB),
    "27b-split": Case(RandomModel("27b"), _SPLIT, split=Split(host_layers=1 / 3)),
}
OTHERS = {
    "27b-load": Case(RandomModel("27b"), measures("load"), None, drafts=False),
    "8b-plain": Case(RandomModel("8b"), measures("round:128"), drafts=False),
    "8b-stall": Case(RandomModel("8b"), measures("stall:8192"), drafts=False),
    "27b": Case(RandomModel("27b"), _27B),
    "own": Case(None, measures("chat")),
    "same-bits": Case(None, measures("same-bits"), None),
}
CASES = MAIN | BY_TYPE | GEMMS | FAMILIES | CACHES | SPLITS | OTHERS
GROUPS = {
    "main": list(MAIN),
    "types": list(BY_TYPE),
    "gemms": list(GEMMS),
    "families": list(FAMILIES),
    "caches": list(CACHES),
    "splits": list(SPLITS),
}
