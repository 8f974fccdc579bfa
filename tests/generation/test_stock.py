"""Targets that our kernels do not take run on ggml's, where texts may part at near ties and nowhere else."""

import pytest

import pydflash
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


def modes_of(generator):
    return [mode for mode in MODES if mode != "tree" or not generator.info.tree_refusal]


@pytest.mark.parametrize(
    ("name", "draft"),
    [("narrow qwen3", "dflash2"), ("narrow hybrid", "arctic"), ("narrow sliding", "last layer")],
)
def test_every_mode_with_a_drafter(name, draft, load, rig):
    generator, accepted = load(name, draft), 0
    assert bool(generator.info.tree_refusal) == ("hybrid" in name)
    for mode in modes_of(generator):
        options = {"speculation": mode, "tree_budget": 12, "max_tokens": 16, "logprobs": 2}
        accepted += rig.plain(name, ours=False).compare(generator, PROMPT, **options).stats.accepted_tokens
    assert accepted


@pytest.mark.parametrize("name", ["llama", "sliding", "hybrid"])
def test_lanes_that_leave_one_by_one(name, load, rig):
    plain = rig.plain(name, ours=False)
    asked = [(prompt, SEEDED | {"max_tokens": 8 + 5 * i, "logprobs": 1}) for i, prompt in enumerate(PROMPTS)]
    script = scripted.SideBranch(*(plain.text(prompt, **own) for prompt, own in asked), depths=(3,))
    generator = load(name, script, n_parallel=4, max_tree_budget=8)
    for mode in modes_of(generator):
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


@pytest.mark.parametrize(("n_parallel", "leaves"), [(1, 254), (8, 30)])
def test_a_tree_has_no_more_leaves_than_llama_cpp_has_ids(n_parallel, leaves, load):
    def bush(tokens, budget):
        return list(range(budget)), [-1] * budget

    generator = load("llama", bush, n_parallel=n_parallel, max_tree_budget=255)
    chunks = list(generator.stream(PROMPT, **DEFAULTS, speculation="tree", tree_budget=255))
    assert len(chunks[1].draft) == 1 + leaves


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
