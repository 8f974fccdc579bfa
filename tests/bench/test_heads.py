import json

import numpy as np
import pytest
from head_cases import markov
from head_cases.matrix import Matrix
from head_cases.report import Report, Result, Row
from heads import main

import pydflash
from pydflash.bench import machine
from pydflash.bench.weights import TYPES
from tests.support.benchmarks import script

SMALL = {
    "selector": ["--shapes", "96x1000x32x5", "--types", "f32", "q8_0"],
    "markov": ["--shapes", "1000x96x4", "--types", "f32", "q8_0"],
    "arctic": ["--shapes", "160x96x1000x3", "--types", "f32", "q8_0"],
    "indices": ["--nodes", "1", "70"],
}
QUICK = ["--lanes", "12", "--repeats", "1", "--cache", "warm"]


@pytest.fixture(autouse=True)
def little_ballast(monkeypatch):
    monkeypatch.setattr(machine, "HOST_BALLAST_BYTES", 1 << 20)


def bench(benchmark, *flags):
    return main([benchmark, "-dev", "cpu", *SMALL[benchmark], *QUICK, *flags])


@pytest.mark.parametrize("benchmark_name", SMALL)
def test_every_contender_is_timed_and_agrees_with_ours(benchmark_name, capsys):
    assert bench(benchmark_name, "--json") == 0
    report = Report.from_dict(json.loads(capsys.readouterr().out))
    assert (report.benchmark, report.cache, len(report.rows)) == (benchmark_name, "warm", 2)
    assert len(report.contenders) > 1
    for row in report.rows:
        assert row.labels["lanes"] == 12
        assert {result.contender for result in row.results} == set(report.contenders)
        for result in row.results:
            assert result.us > 0 and result.timing == "calls"
            if result.contender in ("ours", "torch-head"):
                assert result.agreement is None
            else:
                assert result.agreement >= (1 if benchmark_name == "indices" else 0.8), result


def test_ours_is_timed_in_a_graph_on_a_gpu(gpu, capsys):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    shape = ["--shapes", "512x4000x64x8", "--types", "q6_k", "--lanes", "12"]
    assert main(["selector", "-dev", gpu, *shape, "--contenders", "ggml", "logits", "--json"]) == 0
    (row,) = Report.from_dict(json.loads(capsys.readouterr().out)).rows
    assert [row.best(name).timing for name in ("ours", "logits", "ggml")] == ["graph", "graph", "calls"]
    assert not any(result.differs for result in row.results)


def test_the_floor_is_the_heads_bytes_over_the_bandwidth(capsys):
    bench("selector", "--contenders", "ours", "--cache", "cold", "--json")
    report = json.loads(capsys.readouterr().out)
    read = [row["floor_us"] / 1e6 * report["bandwidth"] for row in report["rows"]]
    assert read == pytest.approx([1000 * 96 * 4, 1000 * 3 * 34])
    assert list(report["contenders"]) == ["ours"]


def test_a_failing_contender_costs_only_its_own_cell(monkeypatch, capsys):
    def broken(**_):
        raise MemoryError("out of\nmemory")

    monkeypatch.setattr(markov, "_step", broken)
    assert bench("markov", "--contenders", "numpy", "ggml") == 1
    lines = capsys.readouterr().out.splitlines()
    header, _, row = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:5])
    cells = dict(zip(header, row, strict=True))
    assert cells["numpy"] == "failed" and float(cells["ours"]) > 0 and float(cells["ggml"]) > 0
    assert lines.count("- numpy failed: MemoryError: out of memory") == 1


def test_a_wrong_contender_is_marked(monkeypatch, capsys):
    monkeypatch.setattr(markov, "_step", lambda base_logits, **_: base_logits.argmin(-1))
    bench("markov", "--contenders", "numpy")
    out = capsys.readouterr().out
    assert out.count("* |") == 2 and "0.0% equal to ours" in out


def test_the_fastest_variant_that_ran_is_shown():
    variants = [
        Result("torch", "a", "graph", error="no"),
        *(Result("torch", "b", "graph", us) for us in (9, 7, 8)),
    ]
    assert Row({}, None, variants).best("torch").us == 7


@pytest.mark.parametrize("type", TYPES)
def test_peers_get_the_weights_that_we_get(type):
    matrix = Matrix(machine.open_machine("cpu", 1, False), 50, 2048, type, 0.5)
    stored = matrix.stored
    values = stored.dequantize() if isinstance(stored, pydflash.Quantized) else stored.astype(np.float32)
    np.testing.assert_array_equal(values, matrix.values)
    assert stored.nbytes == matrix.nbytes
    assert values.std() == pytest.approx(0.5, rel=0.05)
    assert len(np.unique(values, axis=0)) == 50


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("selector", ["--types", "q6_k"], "q6_k needs rows of a multiple of 256 weights, not 96"),
        ("markov", ["-dev", "cuda:99"], "device 'cuda:99'"),
        ("indices", ["--contenders", "scan"], "scan cannot run on this machine's cpu"),
    ],
)
def test_what_cannot_run_is_refused_in_one_line(name, flags, message, capsys):
    assert bench(name, *flags) == 1
    out, err = capsys.readouterr()
    assert not out and message in err and err.count("\n") == 1


@pytest.mark.parametrize("flags", [["--shapes", "96x1000"], ["--shapes", "96x0x32x5"], ["--lanes", "0"]])
def test_a_bad_flag_is_named(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        bench("selector", *flags)
    assert f"argument {flags[0]}" in capsys.readouterr().err


def test_it_runs_as_a_script():
    assert (
        "100.0% equal to ours" in script("heads.py", "indices", "-dev", "cpu", "--nodes", "9", *QUICK).stdout
    )
