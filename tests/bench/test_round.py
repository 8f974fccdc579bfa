import json

from pydflash.bench import main

QUICK = ["--rows", "1", "4", "20", "--rounds", "2", "--context", "16"]


def test_each_width_is_timed_on_both_sides(pair, capsys):
    assert main(["round", *pair, *QUICK, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["kernels"].endswith(", exact")
    assert [(row["mode"], row["rows"]) for row in result["rows"]] == [("off", 1), ("chain", 4), ("tree", 20)]
    assert result["rows"][2]["stock"] is None  # ggml's kernels verify no trees
    for row in result["rows"]:
        for side in ["floor", "ours"] + ["stock"] * (row["mode"] != "tree"):
            assert 0 < row[side]["pass_ms"] <= row[side]["round_ms"]
            assert (row[side]["draft_ms"] > 0) == (row["rows"] > 1)


def test_a_target_alone_gets_a_table(pair, capsys):
    assert main(["round", *pair[:2], *pair[4:], *QUICK]) == 0
    rows = [line.replace("|", " ").split() for line in capsys.readouterr().out.splitlines() if "|" in line]
    assert [row[:2] for row in rows[2:]] == [["off", "1"], ["chain", "4"], ["chain", "20"]]


def test_a_shape_takes_no_files(pair, capsys):
    assert main(["round", *pair, "--shape", "8b"]) == 1
    assert "takes no -m or -md" in capsys.readouterr().err
