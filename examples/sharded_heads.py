"""A DFlash2 selector whose head is split across processes, beside the whole one.

    torchrun --nproc-per-node 2 examples/sharded_heads.py

It uses NCCL if each process has a GPU of its own, and otherwise gloo on the CPU.
"""

import os

import torch
import torch.distributed as dist

import pydflash
from pydflash import distributed

VOCAB, HIDDEN, RANK = 10_007, 256, 32


def main() -> None:
    on_gpus = min(torch.cuda.device_count(), len(pydflash.devices()) - 1) >= int(
        os.environ["LOCAL_WORLD_SIZE"]
    )
    device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")

    torch.manual_seed(0)  # Every rank draws the same weights and inputs.
    lm_head, projection = (torch.randn(rows, HIDDEN).to(device) / HIDDEN**0.5 for rows in (VOCAB, RANK))
    codebooks = torch.randn(2, VOCAB, RANK).to(device) / RANK**0.25
    hidden, anchors = torch.randn(4, 8, HIDDEN).to(device), [11, 22, 33, 44]

    ids = distributed.vocab_slice(VOCAB)
    selector = distributed.Selector(
        lm_head[ids.start : ids.stop], projection, *codebooks, ids=ids, device=device
    )
    chains = selector.select_chains(hidden, anchors)

    whole = pydflash.Selector(lm_head, projection, *codebooks, device=device)
    same = torch.equal(chains, whole.select_chains(hidden, anchors))
    print(
        f"rank {dist.get_rank()} holds {ids} on {device}: {chains[0].tolist()}; as unsharded: {same}\n",
        end="",
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
