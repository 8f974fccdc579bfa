"""The CPU's matmul for each weight type and instruction set, against float64 and against ggml's."""

import os
import subprocess

import numpy as np
import pytest

from tests.kernels.test_any_type import TYPES

ROWS, INPUTS = 101, 135  # as in matmul.cpp

# An odd number of blocks, which ends inside a panel of 256 columns where it can.
COLUMNS = {"q1_0": 5 * 128, "q2_0": 11 * 64, "nvfp4": 11 * 64}
COLUMNS |= dict.fromkeys(["f32", "f16", "bf16", "f8_e4m3"], 601)
COLUMNS |= dict.fromkeys(["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "mxfp4"], 21 * 32)

USUAL, PAST_FLOAT16, ONE_SIGN, EXTREME, ZERO, BROKEN = (
    slice(0, 60),
    slice(60, 110),
    slice(110, 125),
    slice(125, 132),
    132,
    slice(133, 135),
)


def activations(columns):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((INPUTS, columns)).astype(np.float32)
    x[PAST_FLOAT16] *= 1e5
    x[ONE_SIGN] = 3000 + 500 * x[ONE_SIGN]  # 32 of these sum to more than float16 holds
    x[EXTREME] = np.sign(x[EXTREME] + np.arange(-3, 4)[:, None] * 2)  # Every byte is 127 or -127.
    x[ZERO] = 0
    x[BROKEN, 77] = np.nan, np.inf
    return x


@pytest.fixture(scope="module")
def program(compile_program):
    return compile_program("matmul", "-O1")


@pytest.mark.parametrize("instruction_set", ["base", "avx2", "avx-vnni", "avx512", "avx512-vnni"])
def test_every_type_is_as_accurate_as_ggml_and_batch_invariant(program, instruction_set):
    environment = os.environ | {"PYDFLASH_CPU_KERNELS": instruction_set}
    if subprocess.check_output([program], env=environment, text=True).strip() != instruction_set:
        pytest.skip(f"needs a CPU with {instruction_set}")
    for name in TYPES:
        columns = COLUMNS.get(name, 3 * 256)
        x = activations(columns)
        output = subprocess.check_output([program, name, str(columns)], input=x.tobytes(), env=environment)
        weights, products = np.split(np.frombuffer(output, np.float32), [ROWS * columns])
        weights = weights.reshape(ROWS, columns).astype(np.float64)
        ggml, alone, *batched = products.reshape(7, INPUTS, ROWS)

        for ours in batched:
            np.testing.assert_array_equal(ours, alone, err_msg=name)
        assert not alone[ZERO].any(), name
        assert not np.isfinite(alone[BROKEN]).any(), name

        # Bytes hold a normal value to about 0.6%, and a sign exactly.
        for rows, most in ((USUAL, 0.007), (PAST_FLOAT16, 0.007), (ONE_SIGN, 0.004), (EXTREME, 2e-6)):
            exact = x[rows].astype(np.float64) @ weights.T
            size = np.linalg.norm(weights) * np.linalg.norm(x[rows]) / np.sqrt(columns)
            our_error, ggml_error = (np.linalg.norm(found[rows] - exact) / size for found in (alone, ggml))
            assert our_error < most, (name, rows)
            # Where ggml's sums overflow, its error is NaN.
            assert not our_error > max(1.01 * ggml_error, 2e-6), (name, rows, our_error, ggml_error)
