"""A model runs on our kernels only if they agree with llama.cpp on a few tokens."""

import pytest

from pydflash.bench import pairs
from tests.generation.rig import random_prompt, target
from tests.support import targets
from tests.support.hooks import hooks


@pytest.fixture
def file(tmp_path):
    """A file that has no verdict yet."""
    return target("llama").save(tmp_path / "target.gguf")


@pytest.mark.parametrize(
    ("architecture", "op", "type"),
    [("llama", "ROPE", "Q4_0"), ("llama", "SWIGLU", "F32"), (targets.HYBRID, "SIGMOID", "F32")],
)
def test_a_fault_in_one_op_is_caught(architecture, op, type, rig, tmp_path):
    model = targets.tiny(architecture, layers=2)
    assert rig.load(model.save(tmp_path / "sound.gguf", type)).info.exact
    file = model.save(tmp_path / "faulty.gguf", type)
    with hooks(skipped_op=op.encode()):
        generator = rig.load(file)
    assert generator.info.kernels == "ggml"
    assert "other logits than llama.cpp's" in generator.info.inexact_reason
    rig.plain(file, ours=False).compare(generator, random_prompt(20), logprobs=2)


@pytest.mark.parametrize("faulty_first", [False, True])
def test_the_verdict_lasts_until_the_file_changes(faulty_first, file, rig):
    def exact(faulty):
        with hooks(skipped_op=b"ROPE" if faulty else None):
            return rig.load(file).info.exact

    assert exact(faulty_first) != faulty_first
    assert exact(not faulty_first) != faulty_first
    target("qwen3").save(file)
    assert exact(not faulty_first) == faulty_first


def test_without_a_cache_each_load_is_checked(file, rig, monkeypatch):
    monkeypatch.setenv("PYDFLASH_CACHE", str(file))  # which cannot become a folder
    assert rig.load(file).info.exact
    with hooks(skipped_op=b"ROPE"):
        assert not rig.load(file).info.exact


def test_a_model_that_magnifies_rounding_passes(rig, tmp_path):
    """Sharp attention in many layers turns the rounding of quantised matmuls into other logits."""
    model = targets.tiny(targets.MOE, layers=12)
    for name, tensor in model.tensors.items():
        if name.endswith(("attn_q_norm.weight", "attn_output.weight")):
            tensor *= 12
    assert rig.load(model.save(tmp_path / "target.gguf", "Q4_0")).info.exact


@pytest.mark.parametrize("op", ["RMS_NORM", "MUL_MAT", "FLASH_ATTN_EXT", "SET_ROWS", "SSM_CONV"])
def test_a_parameter_that_the_importer_does_not_know_is_not_ignored(op, rig):
    with hooks(extended_op=op.encode()):
        info = rig.load("hybrid").info
    assert info.inexact_reason == f"its op {op} has a setting that pydflash's kernels lack"


def test_the_rounding_of_ggmls_activations_is_no_fault(rig, tmp_path):
    """Attention comes late in a hybrid, so switching flash attention shows little of that rounding."""
    pairs.write_target(tmp_path / "target.gguf", pairs.Shape("qwen35", 512, 256, 8, 2048, 2, 1))
    assert rig.load(tmp_path / "target.gguf").info.exact
