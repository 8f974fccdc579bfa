"""A broken drafter still gives the right text, so the drafts themselves are compared with the references."""

import numpy as np
import pytest

import pydflash
from tests.generation.expected import HALF_PRECISION, Drafts, assert_same_drafts, paths_of
from tests.generation.plain import SEEDED
from tests.generation.rig import (
    DRAFTER_ALONE,
    DRAFTERS,
    KINDS,
    dflash2,
    drafter,
    dspark,
    random_prompt,
    rounds,
    target,
)
from tests.support.checkpoint import Checkpoint
from tests.support.hooks import ticking_clock
from tests.support.tokenizer import VOCAB

PROMPT = random_prompt(20)


def assert_reference_drafts(rig, generator, name, model, prompt=PROMPT, *, rounding=0, every=1, **options):
    """Generates, and compares drafts with those of the reference after the same tokens.

    With any `rounding` of the hidden states, which a GPU always has, they may part at near ties.
    """
    options = {"speculation": "tree", "tree_budget": 10, "max_tokens": 6} | DRAFTER_ALONE | options
    found = rounds(generator, prompt, **options)
    reference, end = Drafts(target(name), model, found[-1][0]), len(prompt) + options["max_tokens"]
    deepest = min(generator.info.draft_max, options.get("draft_max", end))
    budget = options["tree_budget"] if options["speculation"] == "tree" else None
    sampling = {key: options[key] for key in SEEDED if key in options}
    shapes = [(len(before), min(deepest, end - len(before) - 1), budget) for before, _ in found[::every]]
    drafts = [paths_of(chunk.draft) for _, chunk in found[::every]]
    if rig.exact and not rounding:
        assert_same_drafts(drafts, [reference.paths(*shape, **sampling) for shape in shapes], exact=True)
        return
    assert any(drafts)
    for draft, shape in zip(drafts, shapes, strict=True):
        reference.assert_near(draft, *shape, **sampling, rounding=rounding or HALF_PRECISION)


@pytest.mark.parametrize("draft", DRAFTERS)
def test_drafts_are_the_references(draft, rig):
    generator = rig.load("narrow qwen3", draft)
    for mode in "chain", "tree":
        for sampling in {}, SEEDED:
            options = {"speculation": mode, "max_tokens": 10, "every": 3} | sampling
            assert_reference_drafts(rig, generator, "narrow qwen3", drafter(draft), **options)


@pytest.mark.parametrize("draft", [*KINDS, "dspark rnn"])
def test_drafts_in_half_precision_part_only_at_near_ties(draft, rig, tmp_path):
    """This holds the CPU to the check that a GPU gets, and shows that the check can fail."""

    def check(model):
        file = pydflash.formats.convert(model.save(tmp_path), tmp_path / "draft.gguf", type="f16")
        generator = rig.load("llama", file, cache_type_k="f16", cache_type_v="f16")
        for options in {"speculation": "chain"} | SEEDED, {"speculation": "tree"}:
            assert_reference_drafts(
                rig, generator, "llama", drafter(draft), rounding=HALF_PRECISION, **options
            )

    check(drafter(draft))
    name = "cell_proj.0.weight" if draft == "arctic" else "layers.1.mlp.down_proj.weight"
    tensors = drafter(draft).tensors
    damaged = tensors[name] * (np.arange(tensors[name].shape[1]) % 16 > 0)  # a column in 16 is lost
    with pytest.raises(AssertionError, match="node"):
        check(Checkpoint(drafter(draft).config, tensors | {name: damaged}))


@pytest.mark.parametrize("name", ["llama", "tied"])
def test_other_targets_heads_and_rope(name, rig):
    assert_reference_drafts(rig, rig.load(name, "last layer"), name, drafter("last layer"))


@pytest.mark.parametrize("draft", ["last layer", "arctic"])
@pytest.mark.parametrize("batches", [{}, {"n_batch": 17, "n_ubatch": 5}], ids=["whole", "in pieces"])
def test_the_final_hidden_state_of_a_long_prompt(draft, batches, rig):
    generator = rig.load("llama", draft, **batches)
    assert_reference_drafts(rig, generator, "llama", drafter(draft), random_prompt(150))


@pytest.mark.parametrize("length", [31, 32, 33, 200])
def test_at_the_edge_of_the_window(length, rig):
    generator = rig.load("llama", "mixed layers")
    assert_reference_drafts(rig, generator, "llama", drafter("mixed layers"), random_prompt(length))


def test_through_many_wraps_of_the_draft_cache(rig):
    """The cache is padded to 32 slots on the CPU, and to 256 on a GPU."""
    tokens = 130 if rig.exact else 1100
    generator = rig.load("narrow llama", "window", n_ctx=2048)
    options = {"max_tokens": tokens, "every": tokens // 40, "tree_budget": 6}
    assert_reference_drafts(rig, generator, "narrow llama", drafter("window"), **options)


@pytest.mark.parametrize("kind", KINDS)
def test_the_two_files_alone_draft(kind, rig):
    generator = rig.load("llama", kind)
    info = generator.info
    assert (info.draft_kind, info.draft_max) == (kind, 3 if kind == "arctic" else 7)
    assert (info.device, info.draft_path) == (rig.device, "fused")
    for mode in "chain", "tree":
        assert_reference_drafts(rig, generator, "llama", drafter(kind), speculation=mode, draft_max=2)


@pytest.mark.parametrize("draft", ["dflash", "dflash2", "dspark bare", "arctic"])
def test_by_default_a_drafter_that_is_sure_of_itself_is_used(draft, rig):
    """A random confidence head doubts every draft, so this DSpark has none."""
    generator = rig.load("narrow qwen3", draft)
    with ticking_clock():
        stats = generator.generate(PROMPT, max_tokens=32, temperature=0).stats
    assert stats.sources[generator.info.draft_kind].drafted_tokens


@pytest.mark.parametrize("in_file", [False, True])
def test_the_block_layout_is_shown_and_can_be_overridden(in_file, rig, tmp_path):
    folder = dspark(sample_from_anchor=in_file).save(tmp_path)
    for override in None, not in_file:
        layout = in_file if override is None else override
        generator = rig.load("llama", folder, sample_from_anchor=override)
        assert (generator.info.sample_from_anchor, generator.info.draft_max) == (layout, 6 + layout)
        model = dspark(sample_from_anchor=layout)
        assert_reference_drafts(rig, generator, "llama", model, speculation="chain")


def test_the_anchor_layout_without_a_markov_head(rig):
    """The rows are the same, and each drafts one position later."""

    def first_chain(**options):
        generator = rig.load("llama", "dflash", spec_type="draft-dflash", **options)
        return rounds(generator, PROMPT, speculation="chain", max_tokens=10)[0][1].draft.tokens.tolist()

    assert first_chain(sample_from_anchor=True)[2:] == first_chain()[1:]


@pytest.mark.parametrize("draft", ["dspark", "dflash2"])
def test_draft_p_min_cuts_a_chain_where_confidence_falls(draft, rig):
    generator, cuts = rig.load("llama", draft), set()
    for seed in range(6):
        prompt, options = random_prompt(8, seed), {"speculation": "chain", "max_tokens": 9} | DRAFTER_ALONE
        whole = rounds(generator, prompt, **options)[0][1].draft
        kept = np.cumprod(np.exp(np.diff(whole.logprobs)) >= 0.35).sum()
        cut = rounds(generator, prompt, **options, draft_p_min=0.35, cache_prompt=False)[0][1].draft
        assert list(paths_of(cut)) == list(paths_of(whole))[:kept]
        cuts.add(kept)
    assert len(cuts) > 1


@pytest.mark.parametrize("draft", ["dflash", "dflash2", "dspark"])
def test_the_screen_keeps_the_drafts(draft, rig):
    generator = rig.load("llama", draft, draft_screen=True)
    assert generator.info.screen_bytes
    assert_reference_drafts(rig, generator, "llama", drafter(draft))
    rig.plain().compare(generator, PROMPT, speculation="chain", max_tokens=8)


def test_padding_rows_are_never_proposed(rig, tmp_path):
    model, padded = dflash2(own_head=True), dflash2(own_head=True)
    codebooks = [f"candidate_selector.{side}_codebook" for side in ("predecessor", "successor")]
    for name in "lm_head.weight", *codebooks:
        padded.tensors[name] = np.concatenate([model.tensors[name], 10 * model.tensors[name][:20]])
    assert len(padded.tensors["lm_head.weight"]) > VOCAB
    assert_reference_drafts(rig, rig.load("llama", padded.save(tmp_path)), "llama", model)


@pytest.mark.parametrize("type", ["f16", "q8_0"])
def test_activations_past_float16_still_draft(type, rig, tmp_path):
    model = dflash2()
    for name in "gate", "up":
        model.tensors[f"layers.0.mlp.{name}_proj.weight"] *= 300
    file = pydflash.formats.convert(model.save(tmp_path), tmp_path / "draft.gguf", type=type)
    rounding = HALF_PRECISION if type == "f16" else 3 * HALF_PRECISION
    assert_reference_drafts(rig, rig.load("llama", file), "llama", model, rounding=rounding)


@pytest.mark.parametrize("name", ["narrow hybrid", "narrow sliding"])
@pytest.mark.parametrize("draft", ["last layer", "arctic"])
def test_verified_tokens_give_the_features_that_a_prompt_gives(name, draft, rig):
    """These targets have no reference, but a text can be read again as a prompt."""
    generator = rig.load(name, draft)
    options = {
        "speculation": "chain" if "hybrid" in name else "tree",
        "tree_budget": 10,
        "draft_max": 3,
    } | DRAFTER_ALONE
    found = rounds(generator, PROMPT, **options)[:-4:2]

    def draft_after(tokens):
        forced = {"logit_bias": {tokens[-1]: 1000}, "max_tokens": 5, "cache_prompt": False}
        chunks = generator.stream(tokens[:-1], temperature=0, **options, **forced)
        return paths_of([next(chunks), next(chunks)][1].draft)

    drafts = [paths_of(chunk.draft) for _, chunk in found]
    assert_same_drafts(drafts, [draft_after(before) for before, _ in found], exact=rig.exact)
