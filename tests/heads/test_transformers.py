"""The example that drafts for a `transformers` model."""

import re
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest

from pydflash import formats

EXAMPLE = Path(__file__).parents[2] / "examples" / "transformers_engine.py"


@pytest.mark.skipif(
    not (find_spec("torch") and find_spec("transformers")), reason="needs torch and transformers"
)
@pytest.mark.slow
def test_the_example_gives_the_models_own_text_in_fewer_passes(monkeypatch, capsys):
    try:
        formats.resolve.locate(formats.DEFAULT_TARGET, "target")
    except FileNotFoundError as error:
        pytest.skip(f"needs the default target: {error}")
    prompt = "Write a Python function that merges two sorted lists."
    monkeypatch.setattr("sys.argv", [str(EXAMPLE), prompt, "--tokens", "24"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "merges two sorted lists" in printed
    assert "the same tokens: True" in printed
    assert int(re.search(r"with drafts: 24 tokens in (\d+) passes", printed)[1]) <= 10
