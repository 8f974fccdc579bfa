"""Activations that overflow the float16 sums of ggml's kernels give the right logits on ours."""

from functools import partial

import numpy as np
import pytest

from tests.generation.rows import logits_along
from tests.support import targets
from tests.support.reference import architectures
from tests.support.tokenizer import BOS


@pytest.mark.parametrize("type", ["q4_1", "q5_1"])
def test_inputs_that_sum_past_float16(type, rig, tmp_path):
    target = targets.tiny("qwen3", layers=1, heads=1, hidden=64, ffn=256)
    target.tensors["blk.0.ffn_up.weight"] *= 1e5
    target = target.quantized(type, only="blk.0.ffn_down.weight")
    text = [BOS, *range(40, 56)]
    found = logits_along(partial(rig.load, target.save(tmp_path / "target.gguf")), text, 4)
    assert np.sqrt(np.mean((found - architectures.logits(target, text)[4:]) ** 2)) < 0.03
