"""Targets that our kernels do not take run on ggml's, where texts may part at near ties and nowhere else."""

import pytest

import pydflash
from pydflash.formats import fit
from tests.generation.plain import DEFAULTS, SEEDED
from tests.generation.rig import MODES, finish, random_prompt, target
from tests.support import scripted, targets
from tests.support.hooks import hooks, kernels

PROMPTS = [random_prompt(length, seed=length) for length in (20, 1, 45, 7, 33)]
PROMPT = PROMPTS[0]


@pytest.fixture(params=[False, True], ids=["usual shapes", "padded"])
def load(request, rig):
    """A GPU always pads a pass to one of a few shapes. The CPU does so when it is told to."""

    def load(*models, **options):
        with kernels(False), hooks(fixed_shapes=request.param):
            return rig.load(*models, **options)

    return load


@pytest.mark.parametrize(
    ("name", "draft"),
    [("narrow qwen3", "dflash2"), ("narrow hybrid", "arctic"), ("narrow sliding", "last layer")],
)
def test_every_mode_with_a_drafter(name, draft, load, rig):
    generator, accepted = load(name, draft), 0
    for mode in MODES:
        options = {"speculation": mode, "tree_budget": 12, "max_tokens": 16, "logprobs": 2}
        accepted += rig.plain(name, ours=False).compare(generator, PROMPT, **options).stats.accepted_tokens
    assert accepted


@pytest.mark.parametrize("name", ["llama", "sliding", "hybrid"])
def test_slots_that_leave_one_by_one(name, load, rig):
    plain = rig.plain(name, ours=False)
    asked = [(prompt, SEEDED | {"max_tokens": 8 + 5 * i, "logprobs": 1}) for i, prompt in enumerate(PROMPTS)]
    script = scripted.SideBranch(*(plain.text(prompt, **own) for prompt, own in asked), depths=(3,))
    generator = load(name, script, n_parallel=4, max_tree_budget=8)
    for mode in MODES:
        requests = [generator.submit(prompt, **DEFAULTS | own, speculation=mode) for prompt, own in asked]
        finish(generator)
        for request, (prompt, own) in zip(requests, asked, strict=True):
            plain.check(request.result(), prompt, **own)


@pytest.mark.parametrize("mode", ["chain", "tree"])
def test_padding_stays_inside_a_table_of_positions(mode, load, rig, tmp_path):
    """Drafts are short, so most of a pass is padding, up to the table's last position."""
    file = targets.tiny(targets.POSITION_TABLE, context=40).save(tmp_path / "target.gguf")
    plain, options = rig.plain(file, ours=False), {"max_tokens": -1, "ignore_eos": True}
    prompts = [PROMPT, PROMPTS[3], PROMPTS[4]]
    script = scripted.Chain(*(plain.text(prompt, **options) for prompt in prompts))
    generator = load(file, lambda tokens, _: script(tokens, 1), n_parallel=4)
    outputs = generator.generate_batch(prompts, **DEFAULTS | options, speculation=mode)
    for prompt, output in zip(prompts, outputs, strict=True):
        plain.check(output, prompt, **options)
        assert len(prompt + output.tokens) == 40


@pytest.mark.parametrize("mode", ["tree", "auto"])
def test_a_request_for_a_tree_gets_a_chain(mode, load, rig):
    plain = rig.plain(ours=False)
    generator = load("llama", scripted.SideBranch(plain.text(PROMPT), depths=(3,)))
    assert "ggml's kernels" in generator.info.tree_refusal
    drafts = [chunk.draft for chunk in generator.stream(PROMPT, **DEFAULTS, speculation=mode) if chunk.draft]
    assert max(map(len, drafts)) > 2
    assert all(draft.depths[-1] == len(draft) - 1 for draft in drafts)


def test_a_sliding_window_does_not_grow_with_the_context(rig):
    def growth():
        short, long = (
            fit(rig.target_file("sliding"), False, device=rig.device, n_ctx=n) for n in (2048, 4096)
        )
        return long.memory["target cache"] - short.memory["target cache"]

    ours = growth()
    with kernels(False):
        assert growth() == ours


def test_drafts_of_several_slots_in_a_window_that_has_wrapped_around(load, rig):
    plain, options = rig.plain("sliding", ours=False), SEEDED | {"max_tokens": 60, "logprobs": 1}
    prompts = [random_prompt(length, seed=length) for length in (230, 250, 300)]
    script = scripted.SideBranch(*(plain.text(prompt, **options) for prompt in prompts), depths=(2, 5))
    generator = load("sliding", script, n_parallel=3, n_ubatch=32)
    outputs = generator.generate_batch(prompts, **DEFAULTS | options, speculation="chain")
    for prompt, output in zip(prompts, outputs, strict=True):
        plain.check(output, prompt, **options)
        assert 0 < output.stats.accepted_tokens < output.stats.drafted_tokens


@pytest.mark.parametrize("draft_max", [2, 7])
def test_draft_max_sizes_the_copies_of_a_recurrent_state(draft_max, rig):
    with kernels(False):
        alone, info = (rig.load("hybrid", draft, draft_max=draft_max).info for draft in (False, "dflash2"))
    assert info.draft_max == draft_max
    assert info.recurrent_bytes == (1 + draft_max) * alone.recurrent_bytes


@pytest.mark.parametrize("type", ["f16", "q8_0", "q4_0"])
def test_a_quantised_pair_parts_only_at_near_ties(type, rig, tmp_path):
    file = target("narrow llama").save(tmp_path / "target.gguf", type.upper())
    draft = pydflash.formats.convert(rig.draft_folder("dflash2"), tmp_path / "draft.gguf", type=type)
    with kernels(False):
        generator = rig.load(file, draft)
    for mode in "chain", "tree":
        for sampling in {}, SEEDED:
            rig.plain(file, ours=False, slack=0.25).compare(generator, PROMPT, speculation=mode, **sampling)
