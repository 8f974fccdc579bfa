import json

import pytest

from pydflash.bench import main
from pydflash.bench.decoding import Answer, race
from pydflash.bench.prompts import PROMPTS

pytestmark = pytest.mark.filterwarnings("ignore::pydflash.DraftWarning")


def summary(capsys, *flags):
    assert main(["generate", *flags, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    return result | {"rows": {row["mode"]: row for row in result["rows"]}}


def test_every_mode_gives_the_texts_of_off(pair, capsys):
    result = summary(capsys, *pair, "-n", "5")
    assert list(result["rows"]) == ["off", "chain", "tree", "auto"]
    assert (result["prompts"], result["options"]["temperature"]) == (len(PROMPTS), 0)
    assert result["rows"]["off"]["tokens_per_round"] == 1
    for row in result["rows"].values():
        assert (row["tokens"], row["same_texts"]) == (5 * len(PROMPTS), len(PROMPTS))
        assert row["tokens_per_second"] * row["round_ms"] / 1e3 == pytest.approx(row["tokens_per_round"])


def test_a_prompt_file_is_sampled_alone_and_in_batches(pair, tmp_path, capsys):
    (file := tmp_path / "prompts.jsonl").write_text('{"prompt": "one"}\n\n"two"\n"three"\n')
    result = summary(
        capsys, *pair, "-f", str(file), "-n", "6", "--temp", "0.9", "-np", "2", "--modes", "tree:70"
    )
    assert list(result["rows"]) == ["off", "tree:70", "off, 2 slots", "tree:70, 2 slots"]
    assert [row["same_texts"] for row in result["rows"].values()] == [3] * 4
    off, tree = (result["rows"][f"{mode}, 2 slots"] for mode in ("off", "tree:70"))
    assert tree["speed_up"] == tree["overall_tokens_per_second"] / off["overall_tokens_per_second"]


def test_the_table_has_a_row_a_mode(pair, capsys):
    assert main(["generate", *pair, "-n", "1", "--spec-mode", "chain"]) == 0
    rows = [line.replace("|", " ").split() for line in capsys.readouterr().out.splitlines() if "|" in line]
    assert [row[:2] for row in rows[2:]] == [["off", "12"], ["chain", "12"]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--modes", "chain:3"], "'chain:3' is not"),
        (["-f", "no such file"], "no such file"),
        (["-s", "-1"], "name a seed"),
    ],
)
def test_bad_input_is_refused_in_one_line(pair, flags, message, capsys):
    assert main(["generate", *pair, *flags]) == 1
    out, err = capsys.readouterr()
    assert not out and message in err and err.count("\n") == 1


def test_figures_are_totals_and_a_failure_costs_one_row():
    def broken(_):
        raise RuntimeError("no luck")

    decoders = {
        "off": lambda _: [Answer([1, 2, 3], 2, 1.0), Answer([4] * 9, 8, 4.0)],
        "broken": broken,
        "chain": lambda _: [Answer([1, 2, 0], 2, 0.5), Answer([4] * 9, 2, 1.5)],
    }
    off, failed, chain = race(decoders, [[7], [8]], repeats=3)
    assert (off.tokens_per_round, off.tokens_per_second, off.same_texts) == (1, 2, 2)
    assert (chain.tokens_per_round, chain.tokens_per_second, chain.round_ms, chain.same_texts) == (
        2.5,
        5,
        500,
        1,
    )
    assert (off.speed_up, failed.speed_up, chain.speed_up) == (1, None, 2.5)
    assert (failed.tokens, failed.error) == (None, "RuntimeError: no luck")
