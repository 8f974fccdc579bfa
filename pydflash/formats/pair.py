"""Whether a drafter fits a target, and the memory that the pair needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydflash import _native
from pydflash.core.arguments import whole_number
from pydflash.errors import ModelError
from pydflash.formats.config import Config
from pydflash.formats.description import Description, describe
from pydflash.formats.files import naming
from pydflash.formats.memory import draft_cache, target_cache
from pydflash.formats.resolve import DEFAULT_TARGET, StrPath, bundled_drafter, resolve_target

_PADDING_ROWS = 4096  # How far a drafter's tables may outrun the target's vocabulary.


@dataclass(frozen=True)
class Fit:
    target: Description
    draft: Description | None
    problems: list[str]
    """Why the two do not fit; empty if they do."""
    memory: dict[str, int]
    """Bytes of "target weights", "target cache", "draft weights" and "draft cache", without scratch."""

    @property
    def fits(self) -> bool:
        return not self.problems

    @property
    def total_bytes(self) -> int:
        return sum(self.memory.values())


def fit(
    target: StrPath | None = None,
    draft: StrPath | Literal[False] | None = None,
    n_ctx: int = 4096,
    n_parallel: int = 1,
    *,
    device: str = "auto",
) -> Fit:
    """Compare two models, named as for a `Generator`, without reading their weights."""
    n_ctx, n_parallel = whole_number(n_ctx, "n_ctx", low=0), whole_number(n_parallel, "n_parallel", low=1)
    on_cpu = _native.find_device(device.split(",")[0]).name == "cpu"
    if draft is None and target in (None, DEFAULT_TARGET):
        draft = bundled_drafter()
    big = describe(DEFAULT_TARGET if target is None else target, "target")
    if big.format == "GGUF":
        resolve_target(big.path)
    small = None if draft is None or draft is False else describe(draft, "drafter")

    n_ctx = n_ctx or Config(big.settings).integer("context_length")
    with naming(big.path):
        cache = target_cache(big, small, n_ctx, n_parallel, on_cpu)
    memory = {"target weights": big.weight_bytes, "target cache": cache}
    if small is None:
        return Fit(big, None, [], memory)
    with naming(small.path):
        memory["draft weights"] = small.weight_bytes
        memory["draft cache"] = n_parallel * draft_cache(small, n_ctx, on_cpu)
        return Fit(big, small, list(_problems(big, small)), memory)


def _problems(target: Description, draft: Description) -> Iterator[str]:
    if draft.hidden_size != target.hidden_size:
        yield f"the drafter's hidden size is {draft.hidden_size}, but the target's is {target.hidden_size}"
    ours, theirs = draft.vocab_size, target.vocab_size
    slack = 0 if "pydflash.vocab_size" in draft.keys or draft.kind == "arctic" else _PADDING_ROWS
    if ours and theirs and not theirs <= ours <= theirs + slack:
        yield f"the drafter is for {ours} tokens, but the target has {theirs}"
    elif theirs and (mask := draft.keys.get("tokenizer.ggml.mask_token_id", 0)) >= theirs:
        yield f"the drafter's mask token is {mask}, but the target has {theirs} tokens"

    layers = draft.settings.get("target_layers", [target.layers])
    if (depth := draft.settings.get("target_block_count", target.layers)) != target.layers:
        yield f"the drafter is for a target of {depth} layers, but this one has {target.layers}"
    elif max(layers) > target.layers:
        yield f"the drafter reads layer {max(layers) - 1}, but the target has {target.layers} layers"
    elif target.format == "GGUF":
        try:
            _native.check_target(target.path, layers)
        except ModelError as error:
            yield str(error).removeprefix(f"{target.path}: ")
