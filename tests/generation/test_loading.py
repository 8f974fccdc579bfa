"""Loading a pair: refusals, warnings, memory, and loading again."""

import re
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pydflash
from pydflash import DraftWarning, ModelError
from tests.generation.expected import paths_of
from tests.generation.rig import MODES, dflash2, drafter, random_prompt, rounds
from tests.support import drafters
from tests.support.checkpoint import Checkpoint
from tests.support.hooks import ticking_clock
from tests.support.tokenizer import VOCAB

PROMPT = random_prompt(20)
STATM = Path("/proc/self/statm")
needs_proc = pytest.mark.skipif(not STATM.exists(), reason="needs /proc")

CAPPED = """
import resource, sys, pydflash

def load(n_ctx):
    return pydflash.Generator(*sys.argv[1:], device="cpu", n_ctx=n_ctx, n_threads=1, n_ubatch=8)

def generate():
    return load(64).generate("x", max_tokens=4, temperature=0, speculation="chain").tokens

before = generate()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))
for n_ctx in 1 << 20, 1 << 16:
    try:
        load(n_ctx)
    except MemoryError as error:
        print(error)
assert generate() == before
"""


def used_bytes(device):
    """This process's on the host, and everyone's on a GPU."""
    if device == "cpu":
        return int(STATM.read_text().split()[1]) * resource.getpagesize()
    (gpu,) = (found for found in pydflash.devices() if found.name == device)
    return gpu.memory_total - gpu.memory_free


def first_draft(generator):
    return paths_of(rounds(generator, PROMPT, speculation="chain", max_tokens=3)[0][1].draft)


def test_info(rig):
    info = rig.load("llama", "window", n_ctx=100, n_parallel=2, max_tree_budget=9).info
    assert (info.target, info.draft.suffix, info.device) == (rig.target_file("llama"), ".gguf", rig.device)
    assert (info.vocab_size, info.n_ctx, info.n_parallel, info.max_tree_budget) == (VOCAB, 100, 2, 9)
    assert (info.chain_refusal, info.tree_refusal) == (None, None)
    assert rig.load(n_ctx=0).info.n_ctx == 4096


def test_the_drafter_shares_the_targets_head_and_its_cache_stops_at_the_window(rig):
    short, long = (rig.load("llama", "window", n_ctx=n_ctx).info for n_ctx in (800, 8000))
    assert 0 < short.draft_cache_bytes == long.draft_cache_bytes
    own = sum(tensor.nbytes for tensor in drafter("window").tensors.values())
    assert 0 < short.draft_weight_bytes < own + VOCAB * 128 * 4 / 2


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"device": "tpu"}, ValueError, "tpu"),
        ({"device": "cuda:99"}, ValueError, "cuda:99"),
        ({"device": ""}, ValueError, "device"),
        ({"device": 0}, TypeError, "device"),
        ({"n_ctx": 1}, ValueError, "n_ctx"),
        ({"n_ctx": 2**40}, ValueError, "n_ctx"),
        ({"n_ctx": "big"}, TypeError, "n_ctx"),
        ({"n_ctx": 0, "n_ctx_per_slot": 1 << 24, "n_parallel": 128}, ValueError, "n_ctx"),
        ({"n_ctx_per_slot": -1}, ValueError, "n_ctx_per_slot"),
        ({"n_parallel": 0}, ValueError, "n_parallel"),
        ({"n_parallel": 257}, ValueError, "n_parallel.* 256"),
        ({"max_tree_budget": 256}, ValueError, "max_tree_budget.* 255"),
        ({"n_threads": -1}, ValueError, "n_threads"),
        ({"n_batch": 0}, ValueError, "n_batch"),
        ({"n_batch": 2, "n_parallel": 3}, ValueError, "n_batch"),
        ({"n_ubatch": 0}, ValueError, "n_ubatch"),
        ({"cache_type_k": "q6_k"}, ValueError, "cache_type_k"),
        ({"cache_type_v": "int8"}, ValueError, "int8"),
        ({"cache_type_v": "q8_0", "flash_attn": False}, ValueError, "flash"),
        ({"split_mode": "tensor"}, ValueError, "split_mode.*lm_head"),
        ({"tensor_split": [1] * 99}, ValueError, "tensor_split"),
        ({"spec_type": "eagle"}, ValueError, "spec_type"),
        ({"spec_type": "draft-dspark"}, ModelError, "spec_type.*dflash2"),
        ({"draft": False, "draft_screen": True}, ValueError, "draft_screen"),
        ({"draft": "arctic", "draft_screen": True}, ValueError, "screen"),
        ({"draft": "arctic", "sample_from_anchor": True}, ValueError, "layout"),
        ({"draft": 5}, TypeError, "int"),
        ({"draft": Path("no such drafter")}, FileNotFoundError, "no such drafter"),
        ({"target": Path("no such target")}, FileNotFoundError, "no such target"),
        ({"target": "featureless"}, ModelError, "no features.*qwen2"),
    ],
    ids=lambda value: str(value)[:50] if isinstance(value, dict) else "",
)
def test_a_bad_argument_is_refused_by_name(options, error, named, rig):
    with pytest.raises(error, match=named):
        rig.load(**{"draft": "dflash2"} | options)


def test_a_split_by_rows_is_refused_on_cuda_and_means_nothing_on_the_cpu(rig):
    if rig.device == "cpu":
        rig.plain().compare(rig.load(split_mode="row"), PROMPT)
    else:
        with pytest.raises(ValueError, match=r"\(-sm\) row is not supported on CUDA.*use layer"):
            rig.load(split_mode="row")


@pytest.mark.parametrize(
    ("build", "options", "named"),
    [
        (dflash2, {"hidden": 64}, "hidden size is 64.* 128"),
        (dflash2, {"vocab": 200, "mask_token": 0}, f"vocabulary size is 200.* {VOCAB}"),
        (dflash2, {"feature_layers": (0, 5), "target_layers": 6}, "layer"),
        (drafters.arctic, {"hidden": 64}, "hidden size"),
        (drafters.arctic, {"vocab": 200}, "vocabulary size"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(build, options, named, rig, tmp_path):
    with pytest.raises(ModelError, match=f"does not fit.*{named}"):
        rig.load("llama", build(**options).save(tmp_path))


def test_spec_type(rig):
    for spec_type, kind in ("draft-dflash", "dflash2"), ("none", None):
        assert rig.load("llama", "dflash2", spec_type=spec_type).info.draft_kind == kind


def test_a_featureless_target_takes_an_arctic_drafter(rig):
    generator = rig.load("featureless", "arctic")
    assert rig.plain("featureless").compare(generator, PROMPT, speculation="tree").stats.drafted_tokens


@pytest.mark.parametrize("mode", ["chain", "auto"])
def test_a_drafter_that_is_almost_never_right_earns_one_warning(mode, rig):
    generator = rig.load("llama", "dflash2")
    with ticking_clock(), pytest.warns(DraftWarning, match="almost never right") as caught:
        for _ in range(2):
            generator.generate(
                PROMPT, temperature=0, max_tokens=60 if mode == "chain" else 256, speculation=mode
            )
    assert [warning.filename for warning in caught] == [__file__]


def test_a_drafter_that_is_often_right_earns_none(rig, recwarn):
    output = rig.load("narrow qwen3", "dflash2").generate(
        PROMPT, temperature=0, max_tokens=140, speculation="tree"
    )
    assert output.stats.rounds > 48
    assert not recwarn


@pytest.mark.parametrize(
    ("draft", "tensor"),
    [
        ("dflash", "fc.weight"),
        ("dflash2", "layers.1.mlp.up_proj.weight"),
        ("dflash2", "candidate_selector.hidden_projection.weight"),
        ("dspark", "fc.weight"),
        ("dspark", "confidence_head.proj.weight"),
        ("dspark bare", "fc.weight"),
        ("arctic", "cell_proj.0.weight"),
    ],
)
@pytest.mark.parametrize("mode", ["chain", "tree"])
def test_a_planted_nan_gives_valid_ids_the_plain_text_and_one_warning(draft, tensor, mode, rig, tmp_path):
    model = drafter(draft)
    spoiled = model.tensors[tensor].copy()
    spoiled[0, 0] = np.nan
    generator = rig.load("llama", Checkpoint(model.config, model.tensors | {tensor: spoiled}).save(tmp_path))
    options = {"speculation": mode, "tree_budget": 8, "max_tokens": 5}
    with pytest.warns(DraftWarning, match="not finite") as caught:
        found = rounds(generator, PROMPT, **options)
        rig.plain().compare(generator, PROMPT, **options)
    assert len(caught) == 1
    assert all(0 <= path[-1] < VOCAB for _, chunk in found for path in paths_of(chunk.draft))


@needs_proc
@pytest.mark.gpu_alone
def test_loading_two_drafters_of_one_shape_in_turns(rig, tmp_path):
    """Each load holds 16 MB of the drafter's cache and as much of the target's."""
    folders = [dflash2(seed=seed).save(tmp_path / str(seed)) for seed in range(2)]
    drafts, used = [], []
    for folder in folders * 20:
        with rig.load("llama", folder, n_ctx=8192, n_ubatch=32) as generator:
            drafts.append(first_draft(generator))
        used.append(used_bytes(rig.device))
    assert drafts[0] != drafts[1]
    assert drafts == drafts[:2] * 20
    assert min(used[-10:]) - max(used[:10]) < 64 << 20


@needs_proc
@pytest.mark.slow
@pytest.mark.gpu_alone
def test_memory_is_flat_over_ten_thousand_rounds(rig):
    generator, used, total = rig.load("llama", "window"), [], 0
    while total < 10_000:
        options = {"speculation": MODES[len(used) % 4], "tree_budget": 6, "max_tokens": 250}
        prompt = random_prompt(20 + len(used), seed=len(used))
        total += generator.generate(prompt, ignore_eos=True, seed=0, **options).stats.rounds
        used.append(used_bytes(rig.device))
    assert min(used[-4:]) - max(used[:8]) < 4 << 20


def test_without_a_usable_gpu(rig, monkeypatch):
    """Asking for one is an error. Where there is a driver, ending on the CPU is a warning with the remedy."""
    if len(pydflash.devices()) > 1:
        pytest.skip("needs a machine without a GPU")
    remedy = re.escape(pydflash.gpu_problem())
    with pytest.raises(ValueError, match=remedy):
        rig.load(device="cuda")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pydflash.core.hardware, "_has_nvidia_driver", lambda: True)
    with pytest.warns(RuntimeWarning, match=remedy) as caught:
        assert rig.load(device="auto").info.device == "cpu"
    assert len(caught) == 1


def test_closing_one_of_two_generators(rig):
    first, second = (rig.load("llama", "dflash2") for _ in range(2))
    expected = first_draft(first)
    first.close()
    assert first_draft(second) == expected


@needs_proc
def test_a_failed_allocation_names_the_size_and_a_small_load_then_works(rig, tmp_path):
    """The first context is too large for the target's cache, and the second for the drafter's alone."""
    if not rig.exact or "libasan" in Path("/proc/self/maps").read_text():
        pytest.skip("needs a process whose address space can be capped")
    draft = pydflash.formats.resolve_draft(dflash2(heads=8, kv_heads=8).save(tmp_path))
    command = [sys.executable, "-c", CAPPED, rig.target_file("llama"), draft]
    child = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert child.returncode == 0, child.stderr
    target_error, draft_error = child.stdout.splitlines()
    assert re.search(r"n_ctx 1048576.*\d{4}", target_error)
    assert re.search(r"drafter's cache", draft_error)
    assert re.search(r"\d{3}", draft_error)


@pytest.mark.parametrize("n_gpu_layers", [0, 1, 3])
def test_a_target_that_is_partly_on_the_gpu(n_gpu_layers, rig):
    generator = rig.load("narrow llama", "last layer", n_gpu_layers=n_gpu_layers)
    assert generator.info.device == (rig.device if n_gpu_layers else "cpu")
    output = rig.plain("narrow llama").compare(generator, PROMPT, speculation="tree", max_tokens=12)
    assert output.stats.accepted_tokens
