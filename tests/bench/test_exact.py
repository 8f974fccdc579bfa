import json

import pytest

from pydflash.bench import main
from pydflash.bench.prompts import PROMPTS
from tests.support import targets
from tests.support.hooks import kernels

pytestmark = pytest.mark.filterwarnings("ignore::pydflash.DraftWarning")


@pytest.fixture
def alone(tmp_path):
    """The flags for a target without a drafter, and three prompts."""
    (tmp_path / "prompts.txt").write_text("one\ntwo\nthree\n")
    target = targets.tiny().save(tmp_path / "target.gguf")
    return ["-m", str(target), "-f", str(tmp_path / "prompts.txt"), "-dev", "cpu", "-t", "1", "-n", "40"]


def test_a_pair_is_checked_in_every_mode_and_in_a_batch(pair, capsys):
    assert main(["exact", *pair, "-n", "4", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    modes = ["chain", "tree", "auto", "all, 8 slots"]
    assert [(row["sampling"], row["mode"]) for row in result["rows"]] == [
        (sampling, mode) for sampling in ("greedy", "seeded") for mode in modes
    ]
    for row in result["rows"]:
        assert (row["same_texts"], row["same_logprobs"]) == (len(PROMPTS), len(PROMPTS))
        assert (row["tokens"], row["largest_difference"]) == (4 * len(PROMPTS), 0)


def test_a_target_alone_gets_drafts_that_are_partly_right(alone, capsys):
    assert main(["exact", *alone, "--modes", "chain", "tree:9", "--sampling", "seeded", "--json"]) == 0
    chain, tree, batch = json.loads(capsys.readouterr().out)["rows"]
    assert 0 < chain["accepted_tokens"] < tree["accepted_tokens"] < tree["tokens"]
    assert batch["accepted_tokens"]


def test_ggmls_kernels_fail_and_the_table_says_why(alone, capsys):
    with kernels(False):
        assert main(["exact", *alone, "--modes", "tree", "--sampling", "greedy", "-np", "1"]) == 1
    out = capsys.readouterr().out
    assert "ggml, not exact, since PYDFLASH_KERNELS is off" in out
    assert "some answers differ" in out
    (row,) = (line.replace("|", " ").split() for line in out.splitlines() if "greedy" in line)
    assert int(row[-2]) < 3
    assert float(row[-1]) > 0
