"""The general decoder of the GPU kernels, compiled for the host and held to ggml's own."""

import subprocess
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]

# The types by the alignment of ggml's block struct.
ALIGNMENTS = {
    1: "f8_e4m3 mxfp4 nvfp4 iq1_m",
    2: "f16 bf16 q1_0 q2_0 q4_0 q5_0 q8_0 q3_K q6_K tq1_0 tq2_0"
    " iq1_s iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s iq4_nl iq4_xs",
    4: "f32 q4_1 q5_1 q2_K q4_K q5_K",
}
TYPES = {name: alignment for alignment, names in ALIGNMENTS.items() for name in names.split()}


def test_every_type_decodes_as_in_ggml(compile_program):
    # A misaligned load is a fault on a GPU, so it is made one here.
    program = compile_program("any_type", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")
    listed = [line.split() for line in subprocess.check_output([program], text=True).splitlines()]
    assert {name for name, by_ggml, _ in listed if by_ggml == "1"} == set(TYPES)
    assert {name for name, _, by_us in listed if by_us == "1"} == set(TYPES)

    row = np.random.default_rng(0).bytes(4 << 16)
    for name, alignment in TYPES.items():
        floats = subprocess.check_output([program, name, str(alignment)], input=row)
        expected, found = np.frombuffer(floats, np.float32).reshape(2, -1)
        finite = np.isfinite(expected)  # random bytes make a few scales that are not
        assert finite.mean() > 0.85, name
        np.testing.assert_allclose(found[finite], expected[finite], rtol=2e-7, err_msg=name)
        assert not np.isfinite(found[~finite]).any(), name
