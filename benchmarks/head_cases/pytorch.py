"""The heads as serving engines compute them: PyTorch, with SGLang's Triton kernels where it is installed."""

import math
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F

from pydflash.bench.machine import Call


def tensors(arrays: Iterable[Any]) -> list[Any]:
    return [torch.as_tensor(array) for array in arrays]


def has_sglang() -> bool:
    return find_spec("sglang") is not None


def sglang(module: str) -> Any:
    return import_module(f"sglang.kernels.ops.speculative.{module}")


def product(rows: Any, head: Any) -> Call:
    rows, head = tensors([rows, head])

    def multiply() -> list[Any]:
        F.linear(rows, head)
        return []

    return multiply


def _packed_top_k(logits: Any, k: int) -> tuple[Any, Any]:
    packed = sglang("dflash_candidates").topk_packed(logits, k, 0)
    return packed[:, :k].contiguous(), packed[:, k:].long()


_PLAIN = "torch.topk and a PyTorch walk"
_TOP_K: dict[str, Any] = {
    _PLAIN: torch.topk,
    "torch.topk and SGLang's walk": torch.topk,
    "SGLang's tiled top-k and walk": lambda logits, k: sglang("lilicorr").lilicorr_topk_lse(logits, k)[:2],
    "SGLang's packed top-k and walk": _packed_top_k,
}


def selector_variants(is_cpu: bool) -> list[str]:
    return [_PLAIN] if is_cpu or not has_sglang() else [name for name in _TOP_K if name != _PLAIN]


def selector(variant: str, k: int, from_logits: bool, rows: Any, anchors: Any, *weights: Any) -> Call:
    """The head product, a top-k, the lattice of all K x K scores, and a walk through it."""
    head, projection, pred, succ = weights
    lanes = len(anchors)
    n = len(rows) // lanes
    ready = F.linear(rows, head) if from_logits else None
    lattice = _compiled(_lattice) if rows.is_cuda else _lattice
    if variant == _PLAIN:
        walk = _compiled(_walk) if rows.is_cuda else _walk
    else:
        walk = _sglang_walk(lanes, n, rows.device)

    def select() -> Any:
        unary, ids = _TOP_K[variant](F.linear(rows, head) if ready is None else ready, k)
        unary, ids = unary.float().view(lanes, n, k), ids.view(lanes, n, k)
        projected = F.linear(rows, projection).view(lanes, n, -1)
        return walk(ids, lattice(ids, unary, projected, anchors, pred, succ))

    return select


@cache
def _compiled(function: Any) -> Any:
    return torch.compile(function, dynamic=True)


def _lattice(ids: Any, unary: Any, projected: Any, anchors: Any, pred: Any, succ: Any) -> Any:
    """The scores [lanes, n, previous, next]. At position 0 every previous token is the anchor."""
    previous = torch.cat([anchors.view(-1, 1, 1).expand_as(ids[:, :1]), ids[:, :-1]], 1)
    pairs = (pred[previous] * projected.unsqueeze(2)) @ succ[ids].transpose(2, 3)
    return unary.unsqueeze(2) + pairs


def _walk(ids: Any, scores: Any) -> Any:
    successors = scores.argmax(-1)
    picks = [successors[:, 0, :1]]
    for i in range(1, ids.shape[1]):
        picks.append(successors[:, i].gather(1, picks[-1]))
    return ids.gather(2, torch.stack(picks, 1)).squeeze(2)


def _sglang_walk(lanes: int, n: int, device: Any) -> Any:
    kernel = sglang("dflash").selector_walk_triton
    greedy = {
        "uniforms": torch.zeros(lanes, n, device=device),
        "temperatures": torch.ones(lanes, device=device),
        "greedy_mask": torch.ones(lanes, dtype=torch.bool, device=device),
    }
    return lambda ids, scores: kernel(candidate_ids=ids, scores=scores, **greedy)[0]


def arctic(weights: Mapping[str, Any], steps: int, hidden: Any, last_tokens: Any) -> Call:
    """The LSTM speculator with tied weights."""
    hidden, last_tokens = tensors([hidden, last_tokens])
    weights = {name: torch.as_tensor(array).to(hidden.dtype) for name, array in weights.items()}
    width = weights["emb.0.weight"].shape[1]
    state_weight = 0.5 ** (0.5 / steps)
    alpha = math.sqrt((1 - state_weight**2) * width / 2) / state_weight

    def activate(norm: str, x: Any) -> Any:
        return F.gelu(F.rms_norm(x, [width], weights[f"{norm}.0.weight"], 1e-6) + weights[f"{norm}.0.bias"])

    def propose() -> list[Any]:
        state, cell, tokens = hidden, None, [last_tokens]
        for step in range(steps):
            gates = F.linear(state, weights[f"proj.{min(step, 1)}.weight"]).view(-1, 4, width)
            gates = gates.add(weights["emb.0.weight"][tokens[-1]].unsqueeze(1), alpha=alpha)
            forget, enter, leave = gates[:, :3].sigmoid().unbind(1)
            new = enter * activate("cell_ln", gates[:, 3])
            cell = new if cell is None else new.addcmul(forget, cell)
            state = leave * activate("ln", cell)
            tokens.append(F.linear(state, weights["head.0.weight"]).argmax(-1))
        return tokens[1:]

    return propose
