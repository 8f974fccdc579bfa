"""The flags that give both servers the same part of a model on the GPU."""

from dataclasses import dataclass
from pathlib import Path

from pydflash.formats.check import checked_header
from pydflash.formats.gguf_file import from_header

Flags = list[str]

# llama.cpp copies the weights in host memory to the GPU for each micro-batch of a prompt. That is fastest
# with long micro-batches, and from memory that is not mapped.
_STOCK_FLAGS = ["-ub", "2048", "--load-mode", "none"]


@dataclass(frozen=True)
class Split:
    cached_experts: float = 0  # the share of the experts' bytes that the GPU has room for
    host_layers: float = 0  # or else the share of the layers that stay in host memory

    def flags(self, target: Path) -> tuple[Flags, list[Flags]]:
        """Ours, and each of llama-server's settings that could be its best."""
        model = from_header(checked_header(target, "target"))
        layers = model.keys[f"{model.architecture}.block_count"]
        if self.host_layers:
            placed = ["-ngl", str(layers + 1 - round(self.host_layers * layers))]
            # --no-host lets it repack the weights in host memory, for faster rounds and slower prompts.
            return placed, [placed + _STOCK_FLAGS, [*placed, "--no-host"]]
        experts = sum(tensor.nbytes for name, tensor in model.tensors.items() if "_exps." in name)
        if not experts:
            raise ValueError(f"{target} has no experts")
        cache = ["-cmoe", "--moe-cache-mib", str(round(self.cached_experts * experts / 2**20))]
        whole_layers = ["-ncmoe", str(layers - round(self.cached_experts * layers))]
        return cache, [cache + _STOCK_FLAGS, whole_layers + _STOCK_FLAGS]
