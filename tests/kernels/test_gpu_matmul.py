"""On a GPU, a matmul gives the same bits at every width of a pass, and is as near to the truth as ggml's."""

import subprocess

import pytest

from tests.kernels.test_any_type import TYPES

# Where ggml rounds the activations as we do, or not at all, what is left is the rounding of float32 sums.
FLOAT32_SUMS = 1e-6


@pytest.fixture(scope="module")
def program(gpu, compile_program):
    return compile_program("gpu_matmul", "-O2")


@pytest.mark.parametrize("type", TYPES)
def test_bits_and_error(program, type):
    lines = subprocess.check_output([program, type], text=True).splitlines()
    assert len(lines) == 5
    for _, shape, different, error, error_of_ggml in map(str.split, lines):
        assert int(different) == 0, shape
        assert float(error) <= float(error_of_ggml) + FLOAT32_SUMS, shape
