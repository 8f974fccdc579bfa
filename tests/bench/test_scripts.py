import json
import sys
from xml.etree import ElementTree

import pytest

from pydflash.bench.report import Report, Result, Row
from tests.formats.dialects import target_folder
from tests.generation.rig import target
from tests.support.benchmarks import figures, script


def test_bars_are_as_long_as_their_times(tmp_path):
    def row(lanes, times):
        results = [Result(name, "", "graph", us) for name, us in times.items()]
        return Row({"shape": "a<b", "type": "q6_k", "lanes": lanes}, 100, results)

    rows = [row(1, {"ggml": 1700, "ours": 170, "screened": None}), row(8, {"ggml": 9999, "ours": 999})]
    report = Report(
        "selector", "cuda:0 (A & B)", {}, 1e12, "cold", dict.fromkeys(["ours", "screened", "ggml"], ""), rows
    )
    (tmp_path / "in.json").write_text(json.dumps(report.as_dict()))
    script("chart.py", tmp_path / "in.json", "-o", tmp_path / "out.svg").check_returncode()

    svg = ElementTree.parse(tmp_path / "out.svg").getroot()
    *_, ggml, ours, screened, floor = svg.findall("{*}rect")
    assert [float(bar.get("width")) for bar in (ggml, ours, screened)] == [340, 34, 0]
    assert float(floor.get("x")) + 1 - float(ours.get("x")) == 20
    words = {text.text for text in svg.findall("{*}text")}
    assert {"a<b", "Q6_K", "1700", "170", "failed"} <= words and "999" not in words


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_memory_is_read_over_rounds_loads_and_context(pair):
    results = figures("memory.py", *pair, "--rounds", 400, "--loads", 5, "--context", 50, 400)
    assert results["rounds"][-1]["rounds"] >= 400
    assert [row["loads"] for row in results["loads"]] == [1, 2, 3, 4, 5]
    short, long = results["context"]
    assert (short["context"], long["context"]) == (50, 400)
    assert 0 < short["draft cache MB"] < long["draft cache MB"]  # This drafter has no window.
    assert short["draft ms"] > 0 and short["host MB"] > short["draft weights MB"] > 0


def test_llama_cpp_drafts_beside_us(pair, peer):
    rows = {row["mode"]: row for row in figures("versus.py", *pair, "--peer", peer, "-n", 6)["rows"]}
    assert list(rows) == ["off", "chain", "auto", "llama.cpp plain", "llama.cpp drafting"]
    assert rows["llama.cpp plain"]["tokens_per_round"] == 1
    assert rows["llama.cpp drafting"]["same_texts"] >= 10  # Its float16 cache may flip a near tie.


def test_lookups_run_without_a_drafter(pair, peer, tmp_path):
    """The target writes only a few tokens, so that pairs of them come again."""
    flags = [
        "-m",
        target("narrow llama").save(tmp_path / "narrow.gguf"),
        "-md",
        "none",
        "--modes",
        "off",
        "tree",
        "--ngram",
        "ngram-mod:2,4",
        "ngram-cache",
        "--prompts",
        2,
    ]
    rows = {
        row["mode"]: row for row in figures("versus.py", *pair, *flags, "--peer", peer, "-n", 200)["rows"]
    }
    assert list(rows) == [
        "off",
        "tree",
        "llama.cpp plain",
        "llama.cpp ngram-mod:2,4",
        "llama.cpp ngram-cache",
    ]
    # The warm-up had the same prompts, so a lookup that remembered it would need only a few rounds.
    assert 1 < rows["tree"]["tokens_per_round"] < 4
    assert 1 < rows["llama.cpp ngram-mod:2,4"]["tokens_per_round"] < 3


def test_both_sides_load_the_random_pair(peer, private_cache):
    small = {"hidden_size": 512, "intermediate_size": 256, "num_hidden_layers": 9, "vocab_size": 1000}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    flags = [word for setting in small.items() for word in ("--set", *setting)]
    rows = figures("large_round.py", *flags, "--peer", peer, "-dev", "cpu", "-t", 1, "-n", 4)["rows"]
    assert len(rows) == 4 and all(row["tokens"] == 8 and row["round_ms"] > 0 for row in rows)


def test_a_missing_peer_is_named(pair, tmp_path):
    done = script("versus.py", *pair, "--peer", tmp_path / "none")
    assert done.returncode == 1 and "none does not exist; build it" in done.stderr


def test_the_chart_of_rounds_has_one_scale(tmp_path):
    modes = {"llama.cpp drafting": 10, "chain": 5, "llama.cpp plain": 4, "off": 2}
    rows = [{"mode": mode, "round_ms": ms} for mode, ms in modes.items()]
    (tmp_path / "a<b.json").write_text(json.dumps({"device": "cpu", "rows": rows}))
    script("round_chart.py", tmp_path / "a<b.json", "-o", tmp_path / "out.svg").check_returncode()
    svg = ElementTree.parse(tmp_path / "out.svg").getroot()
    assert [float(bar.get("width")) for bar in svg.findall("{*}rect")[-4:]] == [290, 145, 116, 58]
    assert {"a<b", "10.00"} <= {text.text for text in svg.findall("{*}text")}

    (tmp_path / "plain.json").write_text(json.dumps({"device": "cpu", "rows": rows[2:]}))
    done = script("round_chart.py", tmp_path / "plain.json", "-o", tmp_path / "out.svg")
    assert done.returncode == 2 and "no time for the mode 'llama.cpp drafting'" in done.stderr


def test_both_kernels_diverge_a_little_from_float32(tmp_path):
    source = target_folder(target("llama").as_checkpoint(), tmp_path / "source")
    done = script("divergence.py", source, "--type", "q8_0", "-dev", "cpu")
    done.check_returncode()
    ours, stock = (float(line.split(": ")[1].split()[0]) for line in done.stdout.splitlines())
    assert 0 < ours < 0.1 and ours == pytest.approx(stock, rel=0.5)
