"""Weights in host memory on our kernels: layers that the CPU multiplies, and experts behind a cache.

Without a GPU, the CPU stands for one. It then runs the same programs, books and arithmetic, but not the
CUDA kernels.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import pydflash
from pydflash.bench import pairs
from tests.generation.plain import DEFAULTS
from tests.generation.rig import MODES, dflash2, random_prompt
from tests.generation.test_exact import model
from tests.kernels.test_any_type import TYPES
from tests.support import targets
from tests.support.hooks import hooks

MIB = 1 << 20
ALL_EXPERTS = [("exps", "cpu")]
OPTIONS = DEFAULTS | {"max_tokens": 12, "logprobs": 3, "ignore_eos": True, "cache_prompt": False}
PROMPTS = [random_prompt(length, seed) for seed, length in enumerate([70, 3, 40])]
BYTE_TYPES = sorted(set(TYPES) - {"f32", "f16", "bf16", "f8_e4m3"})


@cache
def moe(layers=6):
    """Its last layer's experts have another type, and so a pool of their own."""
    target = model("moe", "q4_0", layers=layers)
    last = f"blk.{layers - 1}.ffn_down_exps.weight"
    other = model("moe", layers=layers).quantized("q8_0", only=last)
    return targets.Target(target.architecture, target.metadata, target.tensors | {last: other.tensors[last]})


@pytest.fixture
def load(rig, tmp_path):
    """Loads a target as on a GPU. If that is simulated, it has `free` bytes."""

    def load(target, draft=False, free=1 << 40, **options):
        file = tmp_path / f"{id(target)}.gguf"
        if not file.exists():
            target.save(file)
        with hooks(simulated_gpu_bytes=free) if rig.device == "cpu" else nullcontext():
            return rig.load(file, draft, **options)

    return load


@pytest.fixture
def simulated(device):
    if device != "cpu":
        pytest.skip("is about the simulated GPU")


def bits(generator, prompts=PROMPTS, **options):
    return [output.logprobs for output in generator.generate_batch(prompts, **OPTIONS | options)]


def first_logprob(generator):
    return generator.score(PROMPTS[2], [5]).logprobs[0].logprob


def distance(first, second):
    """The root mean square of the differences in a prompt's log-probabilities."""
    rows = [[token.logprob for token in own.score(PROMPTS[0]).logprobs] for own in (first, second)]
    return np.sqrt(np.mean(np.subtract(*rows) ** 2))


@pytest.mark.parametrize("type", BYTE_TYPES)
def test_the_cpu_and_the_stream_give_each_type_the_same_bits(type, load):
    """A pass of 70 rows streams the weights, and passes of 16 go to the CPU. The head's last tile is cut."""
    target, placed = (
        model("dense", type, layers=1),
        {"override_tensor": [("attn_[qv]\\.|ffn_down|^output\\.", "cpu")]},
    )
    wide, narrow = load(target, **placed), load(target, **placed, n_batch=16)
    assert wide.info.exact, wide.info.inexact_reason
    assert wide.score(PROMPTS[0]).logprobs == narrow.score(PROMPTS[0]).logprobs
    assert bits(wide, PROMPTS[:1], max_tokens=2) == bits(narrow, PROMPTS[:1], max_tokens=2)
    # Some of its matmuls round as the CPU's do, so it is about as near to the whole model as the CPU is.
    whole = load(target)
    assert distance(wide, whole) <= 1.5 * distance(load(target, device="cpu"), whole)


@pytest.mark.parametrize("kind", ["dense", "hybrid", "sliding", "moe"])
def test_a_target_with_layers_on_the_cpu_is_exact_in_every_mode_and_batch(kind, load, tmp_path):
    target, draft = model(kind, "q4_K", layers=4), dflash2(hidden=256).save(tmp_path / "draft")
    alone, together = (load(target, draft, n_gpu_layers=3, n_parallel=slots) for slots in (1, 3))
    assert alone.info.exact and alone.info.tree_refusal is None, alone.info.inexact_reason
    assert alone.info.n_gpu_layers == 3
    expected = bits(alone, speculation="off")
    for mode in MODES:
        assert bits(together, speculation=mode) == expected


def test_the_text_does_not_depend_on_the_cache_of_experts(load, tmp_path):
    """It is even that of a model which is wholly on the GPU."""
    draft, expected = dflash2(hidden=256, target_layers=6).save(tmp_path / "draft"), bits(load(moe()))
    cached = []
    for mib in 1, 2, 3, 1000:
        generator = load(moe(), draft, override_tensor=ALL_EXPERTS, moe_cache_mib=mib, n_parallel=3)
        assert generator.info.exact, generator.info.inexact_reason
        for mode in MODES:
            assert bits(generator, speculation=mode) == expected
        cached.append(generator.info.expert_cache_bytes / generator.info.host_expert_bytes)
    assert cached == sorted(cached) and cached[0] < 0.4 < cached[2] < cached[3] == 1


@pytest.mark.slow
def test_large_experts_keep_their_bits_while_prefetches_are_cancelled(gpu, tmp_path):
    """Tiny experts have arrived before a guess turns out wrong. These take longer than a layer does."""
    file = tmp_path / "large.gguf"
    pairs.write_target(file, replace(pairs.SHAPES["30b-a3b"], num_hidden_layers=8), even_routing=True)
    outputs = []
    for placed in {}, {"override_tensor": ALL_EXPERTS, "moe_cache_mib": 900}:
        with pydflash.Generator(file, False, device=gpu, n_ctx=1024, n_parallel=2, **placed) as generator:
            assert generator.info.exact, generator.info.inexact_reason
            outputs.append(bits(generator, max_tokens=200))
    assert outputs[0] == outputs[1]


def test_an_mtp_layers_experts_have_a_cache_too(load):
    target = targets.with_mtp_layer(targets.tiny_mellum()).quantized("q8_0")
    generator = load(target, None, spec_type="draft-mtp", override_tensor=ALL_EXPERTS)
    assert generator.info.exact and generator.info.draft_kernels != "ggml"
    assert bits(generator, speculation="tree") == bits(load(target))


@pytest.mark.usefixtures("simulated")
def test_the_cache_follows_the_text_and_outlasts_a_prompt(load):
    """A text of one token chooses the same experts in every round: 2 of 6 in each layer."""
    target = targets.routed_by_token(model("moe", layers=12))
    generator = load(target, override_tensor=ALL_EXPERTS, moe_cache_mib=24)
    assert generator.info.expert_cache_bytes < 0.5 * generator.info.host_expert_bytes

    def misses(prompt, token, count):
        found = []
        with hooks(on_expert_fetch=lambda _, missing, prefetched: found.append(missing)):
            generator.generate(prompt, temperature=0, max_tokens=count, logit_bias={token: 1000})
        return np.reshape(found, (count, 12)).sum(axis=1).tolist()

    for token in 7, 8, 9:
        assert misses([token], token, 24)[-4:] == [0] * 4
    assert misses([*random_prompt(128), 9], 9, 1)[0] <= targets.EXPERTS


@pytest.mark.usefixtures("simulated")
def test_each_layer_prefetches_the_next_ones_experts(load):
    """The routers' inputs differ only by their norms' weights. A blind guess would find a third."""
    target = targets.routed_by_token(model("moe", layers=12))
    generator, layers = load(target, override_tensor=ALL_EXPERTS, moe_cache_mib=24), []
    with hooks(on_expert_fetch=lambda *counts: layers.append(counts)):
        for token in range(7, 27):
            generator.generate([token], max_tokens=1)
    _, misses, prefetched = np.reshape(layers, (20, 12, 3)).sum(axis=0).T
    assert misses.min() > 0
    assert prefetched[0] == 0 and (prefetched[1:] > 0.75 * misses[1:]).all()


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize(("like_a_gpu", "layers_read_again"), [(False, 6), (True, 1)])
def test_a_gpu_reads_the_weights_once_for_a_prompt_and_its_first_token(like_a_gpu, layers_read_again, load):
    """The hook sees each layer that runs without a chunk. No chunk needs the last layer's experts."""
    generator, layers = load(moe(), override_tensor=ALL_EXPERTS), []
    generator.generate([7], max_tokens=1)  # The first round of all has a pass of its own.
    with hooks(tiles=like_a_gpu, on_expert_fetch=lambda *counts: layers.append(counts)):
        generator.generate(random_prompt(30), max_tokens=1)
    assert len(layers) == layers_read_again


@pytest.mark.usefixtures("simulated")
def test_a_cache_that_is_smaller_than_one_tokens_experts_still_has_hits(load):
    """The layers take turns, so a cache that gave up its oldest experts would never have one."""
    target = targets.routed_by_token(model("moe", layers=12))
    generator = load(target, override_tensor=ALL_EXPERTS, moe_cache_mib=13)
    places = round(
        12 * targets.EXPERTS * generator.info.expert_cache_bytes / generator.info.host_expert_bytes
    )
    assert targets.EXPERTS < places < 12 * targets.USED_EXPERTS
    hits = []
    with hooks(on_expert_fetch=lambda found, *_: hits.append(found)):
        generator.generate([7], temperature=0, max_tokens=12, logit_bias={7: 1000})
    assert sum(hits[-12:]) >= places - 2 * targets.USED_EXPERTS


def test_what_our_kernels_cannot_offload_runs_on_ggmls(load):
    experts = targets.routed_by_token(model("moe")).quantized("q8_0")  # No rounding changes its choices.
    for target, options, reason in [
        (model("dense", "f16", layers=2), {"n_gpu_layers": 2}, "not quantised"),
        (experts, {"override_tensor": ALL_EXPERTS, "moe_cache_mib": 0}, "no cache on the GPU"),
    ]:
        generator = load(target, **options)
        assert reason in generator.info.inexact_reason
        assert generator.info.host_expert_bytes == 0
        assert first_logprob(generator) == pytest.approx(first_logprob(load(target)), abs=0.2)


def least_memory(fits, high=64 * MIB):
    """To within 64 KiB."""
    low = 0
    while high - low > 64 << 10:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high


SMALL = {"n_ctx": 64, "n_batch": 8, "max_tree_budget": 1}


@pytest.mark.usefixtures("simulated")
def test_fitting_moves_the_fewest_layers_to_host_memory(load):
    target = model("dense", "q8_0", layers=8)
    whole = least_memory(
        lambda free: load(target, free=free, **SMALL).info.n_gpu_layers < 0 and free > 4 * MIB
    )
    layer = sum(
        own.data.nbytes for name, own in target.tensors.items() if "blk.0." in name and hasattr(own, "type")
    )
    infos = [load(target, free=whole - count * layer, **SMALL).info for count in (2, 3, 6)]
    assert all(info.exact for info in infos)
    # The stream's buffers take the room of half a layer.
    assert [9 - info.n_gpu_layers for info in infos] == [3, 4, 7]


@pytest.mark.usefixtures("simulated")
def test_fitting_gives_the_free_memory_to_the_cache_of_experts(load):
    target = model("moe", "q8_0", layers=16)
    experts = sum(own.data.nbytes for name, own in target.tensors.items() if "exps" in name)
    others = least_memory(
        lambda free: load(target, free=free, override_tensor=ALL_EXPERTS, **SMALL).info.exact
    )
    assert load(target, free=others + 2 * experts, **SMALL).info.override_tensor == ()
    for share in 0.2, 0.5:
        info = load(target, free=int(others + share * experts), **SMALL).info
        assert info.exact and info.host_expert_bytes == experts
        assert info.expert_cache_bytes == pytest.approx((share + 1 / 8) * experts, abs=1.5 * MIB)
    too_little = load(target, free=others - MIB, override_tensor=ALL_EXPERTS, **SMALL).info
    assert "no cache on the GPU" in too_little.inexact_reason
    long = SMALL | {"n_ctx": "auto", "fit_ctx": 64}
    shared = load(target, free=int(others + 0.5 * experts), **long).info
    assert shared.n_ctx > 64 and shared.expert_cache_bytes > 0.4 * experts
