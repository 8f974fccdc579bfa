"""The benchmark suite, on tiny models. The last tests need a stock build of llama.cpp."""

import json
import math
from xml.etree import ElementTree

import pytest

import pydflash
from pydflash.bench import pairs, targets, weights
from pydflash.formats.check import checked_header
from pydflash.formats.gguf_file import from_header
from tests.support.benchmarks import script
from tests.support.hooks import hooks


def race(folder, *flags):
    output = folder / "results.jsonl"
    common = [
        "--tiny",
        "-dev",
        "cpu",
        "-t",
        1,
        "--repeats",
        1,
        "--bandwidth",
        1,
        "--folder",
        folder,
        "-o",
        output,
    ]
    done = script("race.py", *flags, *common)
    rows = map(json.loads, output.read_text().splitlines()) if output.exists() else []
    return done, {(row["case"], row["measure"]): row for row in rows}


def test_a_failing_peer_costs_only_its_own_figures(tmp_path):
    (stock := tmp_path / "stock").mkdir()
    for name in "llama-server", "llama-bench":
        (stock / name).write_text("#!/bin/sh\necho out of order >&2\nexit 3\n")
        (stock / name).chmod(0o755)
    done, rows = race(tmp_path, "8b", "q3_k", "--stock", stock)
    assert done.returncode == 1 and done.stderr.count("out of order") == 2
    assert [measure for _, measure in rows] == [
        *("prompt:16", "round:4", "prompt:64", "prompt:512"),
        *("rows:1", "rows:8", "rows:32", "rows:200"),
    ]
    assert all(row["ours"] > 0 and row["stock"] is None for row in rows.values())

    # At 1 GB/s, a step's floor in nanoseconds is its bytes: all but the embeddings and the last norm.
    tensors = from_header(checked_header(tmp_path / "8b-tiny-q3_k.gguf", "target")).tensors
    read = sum(
        t.nbytes for name, t in tensors.items() if name not in ("token_embd.weight", "output_norm.weight")
    )
    assert rows["q3_k", "rows:1"]["floor"] == pytest.approx(read / 1e6)


def test_bad_arguments_are_named(tmp_path):
    assert "no case '9b'" in race(tmp_path, "9b")[0].stderr
    assert "llama-bench does not exist" in race(tmp_path, "q4_k", "--stock", tmp_path)[0].stderr


def test_a_mix_has_its_types_at_the_right_scale(tmp_path):
    pairs.write_target(
        path := tmp_path / "mix.gguf", pairs.Shape("qwen3", 256, 256, 8, 512, 2, 1), "ud-q2_k_xl"
    )
    tensors = from_header(checked_header(path, "target")).tensors
    matrices = [tensor for name, tensor in tensors.items() if len(tensor.shape) == 2]
    types = {tensor.type.name.lower() for tensor in matrices}
    assert len(types) >= 8 and types <= set(weights.MIXES["ud-q2_k_xl"])
    assert [tensor.read().std() for tensor in matrices] == pytest.approx([1 / 16] * len(matrices), rel=0.1)


@pytest.mark.parametrize(
    ("name", "billions"), [("gemma-4-26b", 25.2), ("glm-4.7-flash", 29.9), ("nemotron-3-nano", 31.6)]
)
def test_a_shape_has_as_many_weights_as_the_published_model(name, billions):
    tensors = targets.random_target(pairs.SHAPES[name], "q4_k").tensors.values()
    assert round(sum(math.prod(tensor.shape) for tensor in tensors) / 1e9, 1) == billions


def test_experts_whose_rows_do_not_suit_a_k_quant_are_written_as_q5_0(tmp_path):
    shape = pairs.Shape("qwen3moe", 256, 96, 1, 512, 2, 1, experts=3, experts_used=1)
    pairs.write_target(path := tmp_path / "moe.gguf", shape)
    down = from_header(checked_header(path, "target")).tensors["blk.0.ffn_down_exps.weight"]
    assert down.type.name == "Q5_0"
    assert down.read().std() == pytest.approx(96**-0.5, rel=0.1)


def test_even_routing_leaves_a_cache_of_experts_only_the_hits_of_chance(tmp_path):
    shape = pairs.Shape("qwen3moe", 512, 512, 8, 2048, 2, 1, experts=32, experts_used=8)

    def hit_rate(even_routing):
        pairs.write_target(file := tmp_path / f"{even_routing}.gguf", shape, "q4_k", even_routing)
        with hooks(simulated_gpu_bytes=1 << 40):
            generator = pydflash.Generator(
                file,
                False,
                device="cpu",
                n_ctx=512,
                n_threads=1,
                override_tensor=[("exps", "cpu")],
                moe_cache_mib=6,
            )
        counts = []
        with hooks(on_expert_fetch=lambda *own: counts.append(own)):
            generator.generate(
                list(range(300, 428)), temperature=0, max_tokens=48, ignore_eos=True, speculation="off"
            )
        hits, misses, _ = map(sum, zip(*counts, strict=True))
        return hits / (hits + misses), generator.info.expert_cache_bytes / generator.info.host_expert_bytes

    (even, share), (usual, _) = hit_rate(True), hit_rate(False)
    assert even == pytest.approx(share, abs=0.06) and usual > 1.5 * share


@pytest.mark.slow
def test_only_the_first_load_is_checked(tmp_path):
    done, rows = race(tmp_path, "27b-load")
    assert done.returncode == 0, done.stderr
    times = {measure: row["ours"] for (_, measure), row in rows.items()}
    assert list(times) == ["probe:1", "load:1", "probe:2", "load:2", "check"]
    assert times["check"] == times["load:1"] - times["load:2"]


@pytest.mark.slow
def test_clients_fill_the_context(tmp_path):
    done, rows = race(tmp_path, "27b-fill-4")
    assert done.returncode == 0, done.stderr
    assert rows["27b-fill-4", "context:4"]["ours"] == 4096 and rows["27b-fill-4", "fill:4"]["ours"] > 0


@pytest.mark.slow
def test_each_family_drafts_on_our_kernels(tmp_path):
    done, rows = race(tmp_path, "families")
    assert done.returncode == 0 and "fallback" not in done.stderr, done.stderr
    assert len(rows) == 3 and all(row["ours"] > 0 for row in rows.values())


def test_the_chart_has_a_scale_for_each_panel(tmp_path):
    times = {"round:128": (10, 5), "prompt:2048": (400, 100)}
    rows = [
        {
            "case": "8b",
            "measure": measure,
            "stock": stock,
            "ours": ours,
            "ratio": ours / stock,
            "device": "a<b",
        }
        for measure, (stock, ours) in times.items()
    ]
    (results := tmp_path / "results.jsonl").write_text("\n".join(map(json.dumps, rows)))
    script("round_chart.py", results, "-o", tmp_path / "out.svg").check_returncode()
    svg = ElementTree.parse(tmp_path / "out.svg").getroot()
    assert [float(bar.get("width")) for bar in svg.findall("{*}rect")[-4:]] == [290, 145, 290, 72.5]
    assert {"8B, Q4_K", "10.00", "400"} <= {text.text for text in svg.findall("{*}text")}

    results.write_text(json.dumps(rows[0]))
    done = script("round_chart.py", results, "-o", tmp_path / "out.svg")
    assert done.returncode == 2 and "round and prompt for none of 8b" in done.stderr


def test_both_sides_give_figures(stock, tmp_path):
    done, rows = race(tmp_path, "8b", "q3_k", "--discard", "--stock", stock)
    assert done.returncode == 0, done.stderr
    assert len(rows) == 8 and all(row["ratio"] > 0 for row in rows.values())
    assert not list(tmp_path.glob("*.gguf"))


@pytest.mark.slow
def test_both_servers_take_the_flags_of_a_split(stock, tmp_path):
    done, rows = race(tmp_path, "splits", "--stock", stock)
    assert done.stderr.count("failed: llama-server") == done.stderr.count("-cmoe --moe-cache-mib 5 ") == 2
    assert "MoE cache requires a GPU" in done.stderr
    assert len(rows) == 6 and all(row["ratio"] > 0 for row in rows.values())


@pytest.mark.slow
def test_both_servers_run_the_families_and_the_caches(stock, tmp_path):
    done, rows = race(tmp_path, "families", "8b-prefix", "27b-restore", "--stock", stock)
    assert done.returncode == 0, done.stderr
    assert all(row["ratio"] > 0 for row in rows.values())
    for side in "ours", "stock":
        assert 625 + 4 * 16 <= rows["8b-prefix", "read:4+625"][side] <= 4 * (625 + 16)
        assert 16 <= rows["27b-restore", "read:1000"][side] < 32
