"""Sharded heads in real processes. Each group is started once, and runs all the checks of sharded_rank.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch

from pydflash import distributed
from tests.heads.sharded_rank import CHECKS

ROOT = Path(__file__).parents[2]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}


@pytest.fixture(
    params=["gloo-cpu-2", pytest.param("gloo-cpu-3", marks=pytest.mark.slow), "gloo-gpu-2", "nccl-gpu-1"]
)
def ranks(request, tmp_path_factory):
    """Each rank's results."""
    backend, device, world = request.param.split("-")
    device = request.getfixturevalue("gpu") if device == "gpu" else device
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.heads.sharded_rank", folder, backend, device, world]
    environment = os.environ | ENVIRONMENT | {"PYDFLASH_CACHE": str(folder / "cache")}
    with (folder / "log").open("w") as log:
        processes = [
            subprocess.Popen([*command, str(rank)], cwd=ROOT, env=environment, stdout=log, stderr=log)
            for rank in range(int(world))
        ]
        try:
            codes = [process.wait(300) for process in processes]
        finally:
            for process in processes:
                process.kill()
    assert not any(codes), f"the ranks ended with {codes}:\n{(folder / 'log').read_text()}"
    return [json.loads((folder / str(rank) / "results.json").read_text()) for rank in range(int(world))]


def test_sharded(ranks):
    """One test for all checks, or each of pytest's workers would start the group again."""
    failures = [
        f"{name}, rank {rank}: {results[name]}"
        for name in CHECKS
        for rank, results in enumerate(ranks)
        if results[name]
    ]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def test_a_process_group_is_needed():
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.MarkovChain([[1.0]], [[1.0]], ids=range(1))


@pytest.mark.slow
def test_the_example_runs_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command = [
        *torchrun,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        ROOT / "examples/sharded_heads.py",
    ]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and done.stdout.count("as unsharded: True") == 2, done.stdout + done.stderr
