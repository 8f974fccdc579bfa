"""On our kernels, a row's logits are the same bits in every pass, and as near to the truth as ggml's."""

import os
import subprocess
import sys
from functools import cache, partial

import numpy as np
import pytest

from tests.generation.rig import finish
from tests.generation.rows import SAMPLED, Rows, logits_along
from tests.kernels.test_any_type import ROOT, TYPES
from tests.support import drafters, scripted, targets
from tests.support.hooks import kernels
from tests.support.reference import architectures
from tests.support.tokenizer import BOS

KINDS = {
    "dense": "qwen3",
    "llama": "llama",
    "sliding": targets.SLIDING,
    "moe": targets.MOE,
    "sinks": targets.SINKS,
    "capped": targets.CAPPED,
    "hybrid": targets.HYBRID,
    "positions": targets.POSITION_TABLE,
}
FAST_TYPES = ["f16", "bf16", "q8_0", "q4_0", "q4_K", "q5_K", "q6_K", "iq4_xs", "mxfp4"]


@cache
def model(kind, type="f32", **shape):
    """Its rows are whole blocks of every type."""
    if type != "f32":
        return model(kind, **shape).quantized(type)
    shape = {"hidden": 256, "layers": 2, "heads": 4, "kv_heads": 2, "window": 40, "context": 8192} | shape
    if kind == "capped":  # ggml's CUDA backend has soft caps only for heads of 128 and 256.
        shape = {"head_dim": 128} | shape
    return targets.tiny(KINDS[kind], **{"state_shape": (128, 2, 4)} | shape)


@pytest.fixture
def loader(rig, tmp_path):
    """Gives a function that loads a target with some drafter, on our kernels or on ggml's."""

    def loader(target, *, exact=True, **options):
        file = target.save(tmp_path / f"{len(os.listdir(tmp_path))}.gguf")

        def load(draft=False, ours=True):
            with kernels(ours):
                generator = rig.load(file, draft, **options)
            assert generator.info.exact == (ours and exact), generator.info.inexact_reason
            return generator

        return load

    return loader


def tokens(length, seed=0):
    return np.random.default_rng(seed).integers(BOS, size=length).tolist()


class Trial:
    """A generator whose drafter knows the plain texts, and the ways to run it."""

    def __init__(self, load, ours=True):
        self.script, self.texts = scripted.Chain(), []
        self.generator = load(lambda *arguments: self.script(*arguments), ours)
        self.rows = Rows()

    def plain(self, prompt, count, **options):
        self.rows.case = f"off after {len(prompt)}"
        output = self.generator.generate(prompt, **SAMPLED | options, speculation="off", max_tokens=count)
        self.texts.append(prompt + output.tokens)
        assert np.isfinite(self.rows.along(self.texts[-1][:-1], len(prompt) - 1)).all()
        return output.tokens

    def drafted(self, prompt, expected, mode, budget, **options):
        self.rows.case = f"{mode} of {budget} after {len(prompt)}"
        if mode == "chain":
            self.script = scripted.Chain(*self.texts, spoil_at=min(budget, 6) + 1)
            options["draft_max"] = budget
        else:
            self.script = scripted.RandomTree(*self.texts, seed=budget)
            options["tree_budget"] = budget
        options |= {"speculation": mode, "max_tokens": len(expected)}
        output = self.generator.generate(prompt, **SAMPLED | options)
        assert output.tokens == expected, self.rows.case
        return output.stats

    def rejected_nodes(self, count):
        """Reads the paths of some nodes that no text went through, as prompts."""
        self.rows.case = "a rejected path as a prompt"
        once = [text for text, visits in self.rows.visits.items() if visits == 1]
        assert once
        for text in once[:: max(1, len(once) // count)]:
            self.generator.generate(list(text), **SAMPLED, speculation="off", max_tokens=1)
            assert self.rows.visits[text] == 2

    def every_mode(self, prompt, count=24, budgets=(("chain", 7), ("tree", 15), ("tree", 40)), rejected=6):
        with self.rows:
            expected = self.plain(prompt, count)
            for mode, budget in budgets:
                assert self.drafted(prompt, expected, mode, budget).accepted_tokens, self.rows.case
            if rejected:
                self.rejected_nodes(rejected)


@pytest.mark.parametrize("type", ["f32", "q4_K"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_from_its_first_token_to_past_its_window(kind, type, loader):
    Trial(loader(model(kind, type))).every_mode(tokens(1), count=100)


def test_a_difference_would_be_seen(loader):
    with pytest.raises(AssertionError, match=r"tree of 15 after 1 against off after 1: \d+ rows differ"):
        Trial(loader(model("dense")), ours=False).every_mode(tokens(1), 60, [("tree", 15)])


@pytest.mark.parametrize("type", TYPES)
def test_every_weight_type(type, loader):
    Trial(loader(model("moe", type, layers=1))).every_mode(tokens(20), rejected=3)


@pytest.mark.parametrize("cache_type", ["f16", "q8_0", "q4_0"])
@pytest.mark.parametrize(
    ("kind", "head_dim", "heads", "kv_heads"),
    [
        ("dense", 64, 3, 3),
        ("llama", 96, 7, 1),
        ("moe", 128, 8, 2),
        ("sinks", 64, 16, 2),
        ("capped", 256, 2, 1),
        ("sliding", 192, 3, 1),
        ("hybrid", 256, 6, 1),
    ],
)
def test_head_sizes_and_cache_types(kind, head_dim, heads, kv_heads, cache_type, loader):
    target = model(kind, "q8_0", head_dim=head_dim, heads=heads, kv_heads=kv_heads)
    load = loader(target, cache_type_k=cache_type, cache_type_v=cache_type)
    Trial(load).every_mode(tokens(25), rejected=3)


@pytest.mark.parametrize("state_shape", [(32, 2, 2), (64, 1, 3), (128, 3, 6)])
def test_sizes_of_the_recurrent_state(state_shape, loader):
    target = model("hybrid", state_shape=state_shape)
    Trial(loader(target)).every_mode(tokens(70))
    check_rounding(loader(target), target, most=0.02)


@pytest.mark.parametrize(("kind", "type"), [("dense", "q4_K"), ("sinks", "q8_0"), ("hybrid", "f16")])
def test_every_budget_to_64(kind, type, loader):
    trial, prompt = Trial(loader(model(kind, type))), tokens(28)
    with trial.rows:
        expected = trial.plain(prompt, 70)
        for budget in range(1, 65):
            trial.script, trial.rows.case = scripted.Chain(*trial.texts), f"chain of {budget}"
            options = SAMPLED | {"speculation": "chain", "draft_max": budget, "max_tokens": budget + 3}
            output = trial.generator.generate(prompt, **options)
            assert (output.tokens, output.stats.accepted_tokens) == (expected[: budget + 3], budget)
            assert trial.drafted(prompt, expected[:6], "tree", budget).drafted_tokens >= min(budget, 4)
        trial.rejected_nodes(12)


@pytest.mark.parametrize(("kind", "type"), [("dense", "f16"), ("sliding", "q8_0"), ("hybrid", "q4_K")])
def test_each_node_of_a_tree_is_its_path_decoded(kind, type, loader):
    trial = Trial(loader(model(kind, type)))
    trial.every_mode(tokens(29), count=12, budgets=[("tree", 20)], rejected=1000)
    assert min(trial.rows.visits.values()) == 2


@pytest.mark.parametrize(
    ("kind", "window", "borders"),
    [
        ("dense", 0, (256, 512, 1024, 2048, 4096)),
        ("sinks", 300, (300, 512, 1024)),
        ("hybrid", 0, (512, 1088)),
    ],
)
def test_contexts_across_the_borders_of_spans(kind, window, borders, loader):
    """Spans double in length at these."""
    target = model(kind, "q8_0", hidden=64, ffn=64, heads=2, kv_heads=1, window=window)
    trial = Trial(loader(target, n_ctx=borders[-1] + 64))
    for border in borders:
        prompt, options = tokens(border - 14), {"cache_prompt": kind == "dense"}
        with trial.rows:
            expected = trial.plain(prompt, 36, **options)
            for mode, budget in ("chain", 20), ("tree", 40):
                assert trial.drafted(prompt, expected, mode, budget, **options).accepted_tokens


@pytest.mark.parametrize("kind", ["sliding", "sinks", "capped"])
def test_a_window_whose_cells_are_used_again(kind, loader):
    """The cache of a window has 256 cells here."""
    trial = Trial(loader(model(kind, "q8_0", hidden=64, ffn=64, window=70), n_ctx=1024, n_ubatch=64))
    trial.every_mode(tokens(200), count=150, budgets=[("chain", 30), ("tree", 24)], rejected=3)


@pytest.mark.parametrize("n_batch", [40, 2048])
@pytest.mark.parametrize(
    ("kind", "type"), [("dense", "q4_K"), ("sinks", "q8_0"), ("capped", "f16"), ("hybrid", "q4_0")]
)
def test_slots_that_join_and_leave(kind, type, n_batch, loader):
    """With the small batch a round takes several passes. With the large one, a pass has hundreds of rows."""
    trial = Trial(loader(model(kind, type), n_parallel=6, n_batch=n_batch))
    lengths = [1, 33, 300, 7, 60, 16, 2, 45, 31, 90]
    prompts = [tokens(length, seed) for seed, length in enumerate(lengths)]
    wide = min(n_batch - 1, 64)
    modes = [
        {"speculation": "tree", "tree_budget": wide},
        {"speculation": "chain", "draft_max": 5},
        {"speculation": "off"},
        {"speculation": "tree", "tree_budget": wide - 9},
        {"speculation": "auto"},
    ]
    with trial.rows:
        expected = [trial.plain(prompt, 14 + 5 * (i % 4)) for i, prompt in enumerate(prompts)]
        trial.script, trial.rows.case, requests = scripted.RandomTree(*trial.texts), "a batch", []
        for i, (prompt, answer) in enumerate(zip(prompts, expected, strict=True)):
            requests.append(trial.generator.submit(prompt, **SAMPLED, **modes[i % 5], max_tokens=len(answer)))
            if i % 3 == 2:
                trial.generator.step()
            if i == 6:
                requests[1].cancel()
        finish(trial.generator)
        del requests[1], expected[1]
        assert [request.result().tokens for request in requests] == expected


@pytest.mark.parametrize("kind", ["dense", "moe", "hybrid"])
def test_a_drafters_features_do_not_change_the_logits(kind, loader, tmp_path):
    load = loader(model(kind, "q8_0", layers=4))
    draft = drafters.dflash2(hidden=256).save(tmp_path / "drafter")
    with Rows() as rows:
        for drafter, mode in (False, "off"), (draft, "off"), (draft, "tree"):
            rows.case = f"{mode} {'with' if drafter else 'without'} a drafter"
            output = load(drafter).generate(tokens(9), **SAMPLED, speculation=mode, max_tokens=12)
    assert rows.visits[tuple(tokens(9) + output.tokens[:5])] == 3


@pytest.mark.parametrize("hidden", [1280, 2880, 5120])
def test_wide_rows(hidden, loader):
    """On Hopper, a thread block cluster shares out the norm of such a row."""
    target = model("dense", "q8_0", hidden=hidden, ffn=64, heads=2, kv_heads=1)
    Trial(loader(target)).every_mode(tokens(5), rejected=2)
    check_rounding(loader(target), target, most=0.2)


@pytest.mark.parametrize(("kind", "type"), [("dense", "bf16"), ("moe", "q6_K"), ("capped", "q4_K")])
def test_the_heads_that_need_the_most_shared_memory(gpu, kind, type, loader):
    """A build with CUDAARCHS=86-virtual or 75-virtual keeps to those cards' 99 or 64 KB on any card."""
    target = model(kind, type, head_dim=256)
    Trial(loader(target)).every_mode(tokens(70), budgets=[("chain", 7), ("tree", 15), ("tree", 63)])
    check_rounding(loader(target), target, most=0.2)


def errors(load, target, first=8, count=48):
    """Each row's root mean square distance from float64, on our kernels and on ggml's."""
    text = tokens(first + count, seed=1)
    truth = architectures.logits(target, text)[first:]
    found = (logits_along(partial(load, ours=ours), text, first) for ours in (True, False))
    return [np.nan_to_num(np.sqrt(np.mean((own - truth) ** 2, axis=1)), nan=np.inf) for own in found]


def check_rounding(load, target, most):
    """Medians, since rounding can send a row to another expert."""
    ours, theirs = errors(load, target)
    told = f"ours: median {np.median(ours):.3g}, most {ours.max():.3g}; "
    told += f"ggml's: median {np.median(theirs):.3g}, most {theirs.max():.3g}"
    assert np.isfinite(ours).all(), told
    assert np.quantile(ours, 0.8) < most, told
    assert np.median(ours) < 1.3 * np.median(theirs), told


@pytest.mark.parametrize("kind", KINDS)
def test_float32_is_the_numpy_target(kind, loader, device):
    """A GPU's attention takes float16."""
    check_rounding(loader(model(kind)), model(kind), most=1e-4 if device == "cpu" else 0.02)


@pytest.mark.parametrize(("kind", "type"), list(zip(KINDS, ["q4_K", "q8_0", "q4_0"] * 3, strict=False)))
def test_quantised_kinds_are_as_near_to_numpy_as_on_ggml(kind, type, loader):
    """Activations are rounded to bytes, which these sharp models magnify. Their logits spread by 2."""
    check_rounding(loader(model(kind, type)), model(kind, type), most=0.2)


@pytest.mark.parametrize("type", TYPES)
def test_every_weight_type_is_as_near_to_numpy_as_on_ggml(type, loader):
    target = model("moe", type, layers=1)
    check_rounding(loader(target), target, most=0.2)


@pytest.mark.parametrize(("cache_type", "most"), [("f16", 0.02), ("q8_0", 0.2), ("q4_0", 1.0)])
@pytest.mark.parametrize(("kind", "head_dim"), [("sinks", 64), ("dense", 128), ("capped", 256)])
def test_caches_are_as_near_to_numpy_as_on_ggml(kind, head_dim, cache_type, most, loader):
    target = model(kind, head_dim=head_dim)
    check_rounding(loader(target, cache_type_k=cache_type, cache_type_v=cache_type), target, most)


@pytest.mark.parametrize("gain", [1, 1e5], ids=["usual", "past float16"])
@pytest.mark.parametrize("type", FAST_TYPES)
@pytest.mark.parametrize("matrix", ["output", "blk.0.ffn_down", "blk.0.ffn_down_exps"])
def test_a_product_is_no_further_from_float64_than_ggmls(matrix, type, gain, loader):
    """One matrix has the type, and an odd number of blocks in a row. All else is float32, or zero."""
    columns = {"f16": 1096, "bf16": 1096, "q8_0": 1120, "q4_0": 1120, "mxfp4": 1120}.get(type, 1280)
    shape = {"hidden": columns, "ffn": 32} if matrix == "output" else {"hidden": 72, "ffn": columns}
    target = targets.tiny(targets.MOE if "exps" in matrix else "qwen3", layers=1, heads=1, **shape)
    target.tensors["blk.0.attn_output.weight"] *= 0
    target.tensors[
        "output_norm.weight" if matrix == "output" else f"{matrix}.weight".replace("down", "up")
    ] *= gain
    target = target.quantized(type, only=f"{matrix}.weight")
    scale = gain if matrix == "output" else 1
    ours, theirs = (np.median(own) / scale for own in errors(loader(target), target))
    assert ours < min(0.03, max(1.1 * theirs, 1e-5)), f"ours {ours:.3g}, ggml's {theirs:.3g}"


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ({"head_dim": 12, "heads": 2}, {}, "its heads are 12 wide"),
        ({}, {"flash_attn": False}, "flash attention is off"),
    ],
)
def test_exact_is_false_where_ggml_runs_the_pass(shape, options, reason, loader):
    target = targets.tiny(**shape)
    load = loader(target, exact=False, **options)
    info = load().info
    assert info.kernels == "ggml"
    assert reason in info.inexact_reason
    ours, theirs = (logits_along(partial(load, ours=ours), tokens(24), 8) for ours in (True, False))
    np.testing.assert_array_equal(ours, theirs)


def test_the_switch_turns_every_kernel_off(rig, monkeypatch):
    info = rig.load("qwen3", "dflash2").info
    assert (info.exact, info.inexact_reason) == (True, None)
    assert info.kernels == info.draft_kernels != "ggml"
    with kernels(False):
        info = rig.load("qwen3", "dflash2").info
    assert (info.exact, info.inexact_reason) == (False, "PYDFLASH_KERNELS is off")
    assert info.kernels == info.draft_kernels == info.draft_path == "ggml"
    monkeypatch.setenv("PYDFLASH_KERNELS", "no")
    with pytest.raises(ValueError, match="PYDFLASH_KERNELS must be on or off, not 'no'"):
        rig.load()


def test_exact_is_false_with_unquantised_layers_on_the_cpu(gpu, loader, device):
    load = loader(model("dense", layers=4), exact=device == "cpu", n_gpu_layers=2)
    assert load().info.inexact_reason == (
        None if device == "cpu" else "its weights in host memory are not quantised"
    )


@pytest.mark.parametrize("limit", ["base", "avx2", "avx-vnni", "avx512"])
def test_older_instruction_sets(limit, tmp_path):
    """The kernels are chosen once in a process, which takes the newest set up to the limit that it can."""
    environment = os.environ | {"PYDFLASH_CPU_KERNELS": limit, "CUDA_VISIBLE_DEVICES": ""}
    probe = "import sys, pydflash; print(pydflash.Generator(sys.argv[1], n_ctx=16).info.kernels)"
    command = [sys.executable, "-c", probe, targets.tiny().save(tmp_path / "tiny.gguf")]
    if subprocess.check_output(command, env=environment, cwd=ROOT, text=True).strip() != limit:
        pytest.skip(f"needs a CPU with {limit}")
    chosen = "(every_kind and q4_K and hybrid) or (product and usual and output)"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
