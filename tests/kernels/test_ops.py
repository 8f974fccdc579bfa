"""Each op of the fused kernels gives what ggml's ops give, on each device."""

import functools
import re
import subprocess

import pytest

import pydflash
from tests.kernels.conftest import NATIVE

OPS = re.findall(r'case Op::\w+: return \{"(\w+)"', (NATIVE / "kernels" / "ops.h").read_text())


def limit(description):
    """Some cases say that one side rounds to float16 or to bytes."""
    return 2e-3 if "float16" in description else 2e-2 if "bytes" in description else 2e-5


@pytest.fixture(scope="module")
def lines_for(compile_program):
    program = compile_program("ops")
    return functools.cache(lambda device: subprocess.check_output([program, device], text=True).splitlines())


@pytest.mark.parametrize("op", OPS)
def test_it_agrees_with_ggml(op, device, lines_for):
    cases = [line.split("\t")[1:] for line in lines_for(device) if line.startswith(f"{op}\t")]
    assert cases, "ops.cpp has no case for this op"
    assert [(how, error) for how, error in cases if not float(error) <= limit(how)] == []


def test_the_graph_and_the_program_can_be_printed(monkeypatch, capfd):
    monkeypatch.setenv("PYDFLASH_DUMP", "graph,program")
    pydflash.Generator(NATIVE.parent / "tests/release/format_1/target.gguf", False, device="cpu", n_ctx=64)
    printed = capfd.readouterr().err
    assert re.search(r"^  %1 = rms_norm\(epsilon=[\d.e-]+\) %0 : 1x\d+$", printed, re.M)
    assert re.search(r"^  0: elementwise\n +\d+ values: embedding\(.*\) .*rms_norm", printed, re.M)
    assert re.search(r"^  1: matmul\(", printed, re.M)
