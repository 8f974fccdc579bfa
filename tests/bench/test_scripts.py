import json
import sys
from xml.etree import ElementTree

import pytest
from head_cases.report import Report, Result, Row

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


def test_both_kernels_diverge_a_little_from_float32(tmp_path):
    source = target_folder(target("llama").as_checkpoint(), tmp_path / "source")
    done = script("divergence.py", source, "--type", "q8_0", "-dev", "cpu")
    done.check_returncode()
    ours, stock = (float(line.split(": ")[1].split()[0]) for line in done.stdout.splitlines())
    assert 0 < ours < 0.1 and ours == pytest.approx(stock, rel=0.5)


@pytest.mark.slow
def test_training_on_a_random_model_gives_its_pace_and_peak(tmp_path):
    pytest.importorskip("torch")
    results = figures(
        "training.py", "--tiny", "--steps", 2, "--chats", 8, "-dev", "cpu", "--folder", tmp_path
    )
    assert results["steps"] == 2 and results["tokens a second"] > 0
    assert results["tokens a second in the median step"] > 0
    assert results["peak MiB"] << 20 > 4 * results["weights"] > 0
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_priors_script_shows_what_each_run_has_learned(pair):
    done = script("priors.py", *pair[:4], "-n", 4)
    assert done.returncode == 0, done.stderr
    lines = [line.split() for line in done.stderr.splitlines()]
    alone, beside = ([float(x) for x in line[1:]] for line in lines if line[0] == "kDrafter.bias")
    assert alone == pytest.approx([-0.7]) and beside[0] < -0.7  # A random drafter is seldom right.
