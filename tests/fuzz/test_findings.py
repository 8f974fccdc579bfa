"""What the fuzzer has found, and a short run of it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pydflash import ModelError
from pydflash.formats import resolve_target
from tests.support import targets

pytestmark = pytest.mark.usefixtures("private_cache")


def test_damaged_models_work_or_are_refused():
    command = [sys.executable, "-m", "tests.fuzz", "--seeds", *map(str, range(40))]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    worked, refused, _ = (int(count.split()[0]) for count in run.stdout.split(","))
    assert worked > 0
    assert refused > 0


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.layer_norm_rms_epsilon", -1.0),
        ("attention.layer_norm_rms_epsilon", float("nan")),
        ("rope.dimension_count", 0),
        ("rope.dimension_count", 63),
        ("rope.dimension_count", 66),
        ("rope.dimension_sections", [0, 0, 0, 0]),
        ("rope.dimension_sections", [0, 0, 0, 8]),
        ("rope.dimension_sections", [64, 8, 8, 0]),
    ],
)
def test_settings_that_would_abort_or_hang_the_first_pass(key, value, tmp_path):
    target = targets.tiny(targets.HYBRID, layers=2)
    target.metadata[f"{targets.HYBRID}.{key}"] = value
    with pytest.raises(ModelError, match=key):
        resolve_target(target.save(tmp_path / "target.gguf"))


@pytest.mark.parametrize("name", ["attn_norm.weight", "ssm_dt.bias", "ssm_a", "ssm_conv1d.weight"])
def test_types_that_would_abort_the_first_pass(name, tmp_path):
    target = targets.tiny(targets.HYBRID, layers=2)
    target.tensors[f"blk.0.{name}"] = target.tensors[f"blk.0.{name}"].astype(np.float16)
    with pytest.raises(ModelError, match=f"{name} must be F32"):
        resolve_target(target.save(tmp_path / "target.gguf"))
