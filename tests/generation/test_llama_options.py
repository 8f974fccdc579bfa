"""Options that llama.cpp's users expect: adapters, rope, the context's shift, and fitting to memory."""

import numpy as np
import pytest

import pydflash
from pydflash import _native
from tests.generation.plain import DEFAULTS, SEEDED
from tests.generation.rig import MODES, random_prompt, target
from tests.support import targets
from tests.support.hooks import kernels
from tests.support.targets import Target
from tests.support.weights import RandomWeights

PROMPT = random_prompt(20)


def adapter(path, architecture="llama", width=128):
    """Its alpha is twice its rank."""
    random, tensors = RandomWeights(1), {}
    for name in "blk.0.attn_q.weight", "blk.2.attn_output.weight":
        tensors |= {f"{name}.lora_a": random.linear(4, width), f"{name}.lora_b": random.linear(128, 4)}
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 8.0}
    return Target(architecture, keys, tensors).save(path), tensors


@pytest.mark.parametrize("ours", [True, False])
def test_an_adapter_gives_the_text_of_merged_weights(ours, rig, tmp_path):
    (file, parts), merged = adapter(tmp_path / "adapter.gguf"), targets.tiny()
    for name in merged.tensors:
        if f"{name}.lora_a" in parts:
            merged.tensors[name] += 0.5 * 2 * parts[f"{name}.lora_b"] @ parts[f"{name}.lora_a"]
    plain = rig.plain(merged.save(tmp_path / "merged.gguf"), ours=False)
    assert plain.text(PROMPT) != rig.plain().text(PROMPT)

    with kernels(ours):
        generator = rig.load("llama", "dflash2", lora=[(file, 0.5)])
    assert generator.info.exact == ours
    for mode in MODES:
        plain.compare(generator, PROMPT, speculation=mode, logprobs=2)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_adapters_of_experts_and_embeddings_give_llama_cpps_logits(dtype, rig, tmp_path):
    model, random, files = target("narrow mellum"), RandomWeights(2), []
    changed = ["token_embd", "blk.0.attn_v", "blk.1.ffn_up_exps", "blk.1.ffn_down_exps", "output"]
    for rank in 4, 16:
        tensors = {}
        for name in changed:
            *experts, rows, columns = model.tensors[f"{name}.weight"].shape
            a, b = (*experts, rank, columns), (*experts, rows, rank)
            if name == "token_embd":
                a, b = (rows, rank), (columns, rank)
            tensors[f"{name}.weight.lora_a"] = random.normal(*a, std=0.1).astype(dtype)
            tensors[f"{name}.weight.lora_b"] = random.normal(*b, std=0.1).astype(dtype)
        keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(rank)}
        files.append((Target("mellum", keys, tensors).save(tmp_path / f"{rank}.gguf"), 4 / rank))

    def logprobs(ours, **options):
        with kernels(ours):
            generator = rig.load("narrow mellum", **options)
        assert generator.info.exact == ours, generator.info.inexact_reason
        return np.array([entry.logprob for entry in generator.score(PROMPT).logprobs])

    expected = logprobs(False, lora=files)
    error, effect = (np.median(abs(logprobs(True, lora=lora) - expected)) for lora in (files, None))
    assert error < effect * (0.005 if rig.exact else 0.1)


def test_an_adapter_that_does_not_fit_is_named(rig, tmp_path):
    (tmp_path / "text.gguf").write_text("no model")
    files = [adapter(tmp_path / "other.gguf", "qwen3")[0], adapter(tmp_path / "narrow.gguf", width=64)[0]]
    for file in *files, tmp_path / "text.gguf", rig.target_file("llama"):
        with pytest.raises(pydflash.ModelError, match=f"{file.name}: llama.cpp cannot apply this LoRA"):
            rig.load(lora=[(file, 1)])
    with pytest.raises(FileNotFoundError, match="missing"):
        rig.load(lora=[(tmp_path / "missing", 1)])


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({"rope_freq_base": 500.0}, {"freq_base": 500.0}),
        ({"rope_freq_scale": 0.25}, {"scaling.type": "linear", "scaling.factor": 4.0}),
        (
            {"rope_scaling": "yarn", "rope_freq_scale": 0.25, "yarn_orig_ctx": 64},
            {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 64},
        ),
    ],
    ids=["base", "linear", "yarn"],
)
def test_rope_options_do_what_the_files_keys_do(options, keys, rig, tmp_path):
    stated = targets.tiny()
    stated.metadata |= {f"llama.rope.{key}": value for key, value in keys.items()}
    plain = rig.plain(stated.save(tmp_path / "stated.gguf"))
    assert plain.text(PROMPT) != rig.plain().text(PROMPT)
    generator = rig.load("llama", "dflash2", **options)
    assert generator.info.exact
    plain.compare(generator, PROMPT, speculation="tree", logprobs=1)


@pytest.mark.parametrize(
    ("name", "draft"), [("narrow llama", "arctic"), ("narrow hybrid", "window"), ("narrow sliding", "dspark")]
)
@pytest.mark.parametrize(("n_keep", "n_discard"), [(0, 0), (-1, 7)])
def test_a_shift_goes_on_from_the_shortened_text(name, draft, n_keep, n_discard, rig):
    if not rig.exact:
        pytest.skip("a near tie would part the texts")
    plain, generator = rig.plain(name), rig.load(name, draft, n_ctx=48)
    window, expected, kept = list(PROMPT), [], 20 if n_keep else 0
    while len(expected) < 90:
        new = plain.generate(window, max_tokens=min(48 - len(window), 90 - len(expected))).tokens
        expected, window = expected + new, window + new
        del window[kept : kept + (n_discard or 24)]

    options = DEFAULTS | {"max_tokens": 90, "context_shift": True, "n_keep": n_keep, "n_discard": n_discard}
    outputs = [generator.generate(PROMPT, **options, speculation=mode) for mode in MODES]
    assert [(output.tokens, output.finish_reason) for output in outputs] == [(expected, "length")] * 4
    sampled = {
        tuple(generator.generate(PROMPT, **options | SEEDED, speculation=mode).tokens) for mode in MODES
    }
    assert len(sampled) == 1


def test_positions_that_come_round_again_get_new_noise(rig):
    options = {"temperature": 1000, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1, "ignore_eos": True}
    tokens = rig.load(n_ctx=16).generate([1] * 8, max_tokens=16, context_shift=True, **options).tokens
    assert np.sum(np.equal(tokens[:8], tokens[8:])) < 3


@pytest.mark.parametrize("mode", ["none", "mmap", "mlock", "dio"])
def test_load_modes(mode, rig):
    rig.plain().compare(rig.load("llama", "dflash2", load_mode=mode), PROMPT, speculation="tree")


def test_an_automatic_context_is_the_models_own_if_that_fits(rig, tmp_path):
    assert rig.load("llama", "dflash2", n_ctx="auto", n_gpu_layers="auto").info.n_ctx == 4096
    for length in 100, 9000:
        file = targets.tiny(context=length).save(tmp_path / f"{length}.gguf")
        assert rig.load(file, n_ctx="auto").info.n_ctx == length


def test_an_automatic_context_leaves_room_for_the_drafter(rig, tmp_path):
    if rig.device != "cpu":
        pytest.skip("a GPU's free memory changes while other tests run")
    file = targets.tiny(context=1 << 24, layers=4, kv_heads=2).save(tmp_path / "long.gguf")
    options = _native.TargetOptions()
    options.device, options.fit_context = "cpu", True
    draft, memory = pydflash.formats.resolve_draft(rig.draft_folder("dflash2")), _native.host_memory()
    if memory > 64 << 30:
        pytest.skip("the longest context fits in this machine's memory")
    alone, paired = (_native.fitted(file, drafter, options).n_ctx for drafter in ("", draft))
    assert 4096 < paired < alone < 1 << 24
    for drafter, n_ctx in (False, alone), (draft, paired):
        found = pydflash.formats.fit(file, drafter, n_ctx, device="cpu")
        weights = found.memory["target weights"]
        assert 0.49 < (found.total_bytes - weights) / (memory - weights) <= 0.5


def test_tensors_on_the_host_give_the_same_text(gpu, rig):
    """On the CPU they are there anyway. With these, a GPU's target runs on ggml's kernels."""
    for options in {"override_tensor": [(r"blk\.[01]\.ffn_", "cpu")]}, {"kv_offload": False}:
        generator = rig.load("llama", "dflash2", **options)
        assert generator.info.exact == (rig.device == "cpu")
        rig.plain(ours=rig.device == "cpu").compare(generator, PROMPT, speculation="tree")


@pytest.mark.gpu_alone
def test_a_target_that_does_not_fit_is_split(gpu, tmp_path, private_cache):
    file = targets.tiny(hidden=1024, ffn=16384, layers=4).save(tmp_path / "large.gguf")  # 800 MiB
    with pydflash.Generator(file, False, device=gpu, n_ctx=256) as whole:
        expected = whole.generate(PROMPT, max_tokens=1, logprobs=1, temperature=0).logprobs[0].logprob
    free = next(device.memory_free for device in pydflash.devices() if device.name == gpu) >> 20
    options = {"n_ctx": "auto", "n_gpu_layers": "auto", "fit_ctx": 256, "fit_target": [free - 550]}
    with pydflash.Generator(file, False, device=gpu, **options) as split:
        assert split.info.n_ctx == 256 and 0 < split.info.n_gpu_layers < 5
        found = split.generate(PROMPT, max_tokens=1, logprobs=1, temperature=0).logprobs[0].logprob
    assert found == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {"load_mode": "fast"},
        {"rope_scaling": "ntk"},
        {"rope_freq_scale": -1.0},
        {"yarn_orig_ctx": -5},
        {"override_tensor": [("ffn", "Disk")]},
        {"lora": ["a.gguf"]},
        {"fit_target": [-1]},
        {"fit_ctx": 0, "n_ctx": "auto"},
        {"cache_ram": -2},
        {"ctx_checkpoints": -1},
        {"cache_rom": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_named(options, rig):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        rig.load(**options)
