"""Indexers choose the right keys, and attention over those has the same bits in every pass."""

import subprocess

import pytest


@pytest.fixture(scope="module")
def program(compile_program):
    return compile_program("sparse")


def test_sparse_attention_agrees_with_float64_in_prompts_chains_and_trees(program, device):
    cases = [line.split("\t") for line in subprocess.check_output([program, device], text=True).splitlines()]
    assert len(cases) == 7
    for name, error, bits in cases:
        # Every other type of cache holds the keys and values without rounding.
        assert float(error) <= (3e-2 if name == "a cache of bytes" else 2e-5), name
        assert bits == "same bits", name
