"""What the build asks nvcc for. A script stands in for each toolkit."""

import shutil
import subprocess
from pathlib import Path

import pytest

MODULE = Path(__file__).resolve().parents[2] / "ggml" / "cuda_architectures.cmake"
KNOWN = {"12.0": "75 80 86 89 90", "12.4": "70 75 80 86 89 90", "13.0": "75 80 86 89 90 100 120 121"}

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")


def choose(folder, version, asked="", found=""):
    nvcc, script = folder / "nvcc", folder / "choose.cmake"
    codes = " ".join(f"sm_{code}" for code in KNOWN[version].split())
    nvcc.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && echo "release {version}, V{version}.1" || echo {codes}\n'
    )
    nvcc.chmod(0o755)
    script.write_text(
        f'cmake_minimum_required(VERSION 3.24)\ninclude("{MODULE}")\n'
        f'choose_cuda_architectures("{nvcc}" "{asked}" "{found}")\n'
        'message("${kernel_architectures}|${ggml_architectures}|${cuda_targets}")\n'
    )
    done = subprocess.run(["cmake", "-P", script], capture_output=True, text=True, check=False)
    return done.returncode, " ".join(done.stderr.split())


@pytest.mark.parametrize(
    ("version", "asked", "found", "ours", "ggmls"),
    [
        ("13.0", "", "", "75;80;86;89;90a;120a;86-virtual", "75;80;86;89;90;120;90-virtual"),
        ("12.4", "", "", "75;80;86;89;90a;86-virtual", "75;80;86;89;90;90-virtual"),
        ("13.0", "", "120;86;86", "120a;86", "120;86"),
        ("12.4", "native", "89;120", "89;86-virtual", "89;90-virtual"),
        ("13.0", "86-virtual", "90", "86-virtual", "86-virtual"),
        ("13.0", "86;90a-real", "75", "86;90a", "86;90"),
    ],
)
def test_architectures(version, asked, found, ours, ggmls, tmp_path):
    status, output = choose(tmp_path, version, asked, found)
    expected = [";".join(a if "-" in a else f"{a}-real" for a in side.split(";")) for side in (ours, ggmls)]
    assert (status, output.split("|")[:2]) == (0, expected)


def test_the_build_says_what_it_has(tmp_path):
    assert choose(tmp_path, "13.0", "89;86-virtual")[1].endswith("|sm_89, PTX of compute_86")


@pytest.mark.parametrize(
    ("version", "asked", "message"),
    [
        ("12.0", "", "is CUDA 12.0, and pydflash needs 12.4 or newer"),
        ("12.4", "120", "CUDAARCHS has 120, which CUDA 12.4 cannot build for"),
        ("12.4", "70", "CUDAARCHS has '70'; expected architectures from 75 on"),
        ("13.0", "ampere", "CUDAARCHS has 'ampere'"),
    ],
)
def test_what_cannot_be_built_is_refused(version, asked, message, tmp_path):
    status, output = choose(tmp_path, version, asked)
    assert status and message in output
