"""The least time that a measure could take: that of its bytes or of its arithmetic, whichever is longer."""

import math
from dataclasses import dataclass
from pathlib import Path

from pydflash.bench.machine import TorchMachine, open_machine
from pydflash.bench.weights import BLOCKS
from pydflash.formats.check import checked_header
from pydflash.formats.gguf_file import from_header

from .cases import CLIENT_PROMPT, CLIENT_REPLY, DRAFTED, Measure


@dataclass(frozen=True)
class Limits:
    bytes_a_second: float | None
    flops: float | None  # in float16 matmuls


def measure_limits(device: str) -> Limits:
    """A GPU's need PyTorch. A CPU gets no limit for arithmetic, since its kernels multiply bytes."""
    machine = open_machine(device, repeats=5, cold=False)
    if not isinstance(machine, TorchMachine):
        return Limits(machine.bandwidth(), None)
    size = 8192
    matrix = machine.torch.randn(size, size, device=device).half()

    def multiply() -> list[object]:
        matrix @ matrix.T
        return []

    return Limits(machine.bandwidth(), 2 * size**3 / machine.time_graph(multiply)[0])


class Work:
    """What a model's passes must read and compute. Recurrent state and activations are left out."""

    def __init__(self, target: Path, draft: Path | None, cache_type: str) -> None:
        model = from_header(checked_header(target, "target"))
        keys = {key.removeprefix(f"{model.architecture}."): value for key, value in model.keys.items()}
        chosen = keys.get("expert_used_count", 1) / (keys.get("expert_count") or 1)
        layers = {name: tensor for name, tensor in model.tensors.items() if name.startswith("blk.")}
        shares = [(tensor, chosen if "_exps." in name else 1) for name, tensor in layers.items()]
        head = model.tensors.get("output.weight", model.tensors["token_embd.weight"])
        self.all_bytes = head.nbytes + sum(tensor.nbytes for tensor in layers.values())
        self.step_bytes = head.nbytes + sum(tensor.nbytes * share for tensor, share in shares)
        self.token_flop = 2 * sum(math.prod(tensor.shape) * share for tensor, share in shares)
        self.head_flop = 2 * math.prod(head.shape)

        def total(suffix: str, axis: int) -> int:
            return sum(tensor.shape[axis] for name, tensor in layers.items() if name.endswith(suffix))

        weights, size = BLOCKS[cache_type]
        cached = "attn_k.weight", "attn_v.weight", "attn_kv_a_mqa.weight"
        self.cell_bytes = sum(total(name, 0) for name in cached) * size / weights
        self.cell_flop = 4 * total("attn_output.weight", 1)  # for one token's look at one cached token

        self.draft_bytes = self.draft_flop = 0
        if draft:
            tensors = from_header(checked_header(draft, "drafter")).tensors.items()
            self.draft_bytes = head.nbytes + sum(
                t.nbytes * (chosen if "_exps." in name else 1)
                for name, t in tensors
                if name.startswith(("blk.", "fc."))
            )
            if any(".nextn." in name for name, _ in tensors):  # An MTP layer runs once for each token.
                self.draft_bytes *= DRAFTED
            reads_prompts = ("fc.weight", "attn_k.weight", "attn_v.weight")
            self.draft_flop = 2 * sum(
                math.prod(t.shape) for name, t in tensors if name.endswith(reads_prompts)
            )

    def prompt_flop(self, cached: int, new: int) -> float:
        return new * (self.token_flop + self.draft_flop + self.cell_flop * (cached + new / 2))

    def floor_ms(self, measure: Measure, limits: Limits) -> float | None:
        match measure.kind, measure.sizes:
            case "prompt" | "rows", (new,):
                size, flop = self.all_bytes, self.prompt_flop(0, new)
            case "prefix", (_, shared):
                size, flop = self.all_bytes, self.prompt_flop(0, shared)
            case "turn", (cached, new):
                size, flop = self.all_bytes + cached * self.cell_bytes, self.prompt_flop(cached, new)
            case "round", (cached,):
                size, flop = self.step_bytes + self.draft_bytes + cached * self.cell_bytes, 0
            case "clients", (count,):
                cells = count * (CLIENT_PROMPT + CLIENT_REPLY / 2)
                size = CLIENT_REPLY * (self.step_bytes + cells * self.cell_bytes)
                flop = count * (
                    self.prompt_flop(0, CLIENT_PROMPT + CLIENT_REPLY) + CLIENT_REPLY * self.head_flop
                )
            case _:
                return None
        if not limits.bytes_a_second:
            return None
        return 1e3 * max(size / limits.bytes_a_second, flop / (limits.flops or math.inf))
