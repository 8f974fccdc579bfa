"""The tensor-core decoders of the GPU's matmul, compiled for the host and held to ggml's own."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from pydflash import _native
from tests.support.llama_source import LLAMA_SOURCE

HERE = Path(__file__).resolve().parent
CHUNKS = 128

# These round on the way to float16. The others lose nothing, whatever their scales.
ROUNDED = {"q2_0", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4", "iq4_nl"}
ROUNDED_IN_A_UNIT = {"q2_K", "q4_K", "q5_K", "q6_K", "iq4_xs"}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    ggml = LLAMA_SOURCE / "ggml"
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    if not ggml.is_dir():
        pytest.skip("needs the pinned llama.cpp source")
    if subprocess.run(["c++", "-fsyntax-only", "-xc++", "-"], input=b"_Float16 x;", check=False).returncode:
        pytest.skip("needs a C++ compiler with _Float16")
    libraries, native = Path(_native.__file__).parent / "lib", HERE.parents[1] / "native"
    path = tmp_path_factory.mktemp("decoders") / "decoders"
    # A misaligned load is a fault on a GPU, so it is made one here.
    flags = ["-std=c++20", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    flags += [
        f"-I{folder}"
        for folder in (HERE / "on_host", native, native / "include", ggml / "include", ggml / "src")
    ]
    flags += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lpydflash-ggml-base"]
    subprocess.run(["c++", HERE / "decoders.cpp", "-o", path, *flags], check=True)
    return path


@pytest.fixture(scope="module")
def types(program):
    listed = [line.split() for line in subprocess.check_output([program], text=True).splitlines()]
    return {name: (int(chunk_bytes), found == "1") for name, chunk_bytes, found in listed}


def decoded(program, name, row):
    floats = subprocess.check_output([program, name], input=row.tobytes())
    return np.frombuffer(floats, np.float32).reshape(2, CHUNKS, 256)


def test_every_type_that_ggml_decodes_has_a_decoder(types):
    assert set(types) > ROUNDED | ROUNDED_IN_A_UNIT
    assert [name for name, (_, found) in types.items() if not found] == []


def test_random_blocks_decode_as_in_ggml(program, types):
    for name, (chunk_bytes, _) in types.items():
        rng = np.random.default_rng(0)
        row = rng.integers(256, size=CHUNKS * chunk_bytes, dtype=np.uint8)
        if name == "mxfp4":
            row[::17] = rng.integers(110, 130, size=8 * CHUNKS)  # exponents within float16's range
        expected, found = decoded(program, name, row)
        if name not in ROUNDED | ROUNDED_IN_A_UNIT:
            finite = np.isfinite(expected)  # random bytes make a few scales that are not
            assert finite.mean() > 0.85, name
            np.testing.assert_allclose(found[finite], expected[finite], rtol=2e-7, err_msg=name)
            continue
        block = 256 if name in ROUNDED_IN_A_UNIT else 32
        expected, found = expected.reshape(-1, block), found.reshape(-1, block)
        largest = np.abs(expected).max(axis=1, keepdims=True)
        in_range = largest[:, 0] < 30000
        assert in_range.mean() > 0.4, name
        excess = np.abs(found[in_range] - expected[in_range]) - 2**-9 * largest[in_range]
        assert excess.max() <= 0, name


def test_the_zeros_past_a_rows_end_decode_to_zeros(program, types):
    for name, (chunk_bytes, _) in types.items():
        assert not decoded(program, name, np.zeros(CHUNKS * chunk_bytes, np.uint8))[1].any(), name
