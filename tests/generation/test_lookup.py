"""Drafts from the text itself, alone and in one tree with a drafter's."""

import numpy as np
import pytest

from tests.generation.plain import DEFAULTS, SEEDED
from tests.generation.rig import random_prompt, rounds
from tests.support import scripted
from tests.support.hooks import kernels, ticking_clock

PROMPT = random_prompt(20) * 2
LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"


def copying(generator, given, written, **options):
    """The rounds of a request whose prompt holds one text, and whose grammar dictates another."""
    options = {"grammar": f'root ::= "{written}"', "max_tokens": 400, "speculation": "tree"} | options
    # Each letter must be one token, so tokens of several are banned.
    long = {t: -np.inf for t in range(256, generator.info.vocab_size) if generator.token_bytes(t, False)}
    return [chunk for _, chunk in rounds(generator, [*given.encode(), 10], logit_bias=long, **options)]


@pytest.mark.parametrize("on", [True, False], ids=["ours", "ggml"])
@pytest.mark.parametrize("draft", [None, "dflash2", "arctic"])
@pytest.mark.parametrize("name", ["narrow qwen3", "narrow hybrid", "narrow sliding"])
def test_every_source_gives_the_text_of_off(name, draft, on, rig):
    with kernels(on):
        generator = rig.load(name, draft, n_parallel=3)
    plain, looked_up, cached = rig.plain(name, slack=0 if on else 0.01), 0, 0
    prompts = [PROMPT, PROMPT[:31], random_prompt(9, seed=1), PROMPT]
    for mode in ["chain", "auto"] + ["tree"] * (not generator.info.tree_refusal):
        for sampling in {}, SEEDED | {"repeat_penalty": 1.1}, SEEDED | {"grammar": "root ::= [a-e]+"}:
            options = DEFAULTS | sampling | {"speculation": mode, "tree_budget": 12, "max_tokens": 16}
            with ticking_clock():
                outputs = generator.generate_batch(prompts, **options)
            for prompt, output in zip(prompts, outputs, strict=True):
                plain.check(output, prompt, **options)
                looked_up += output.stats.sources["lookup"].accepted_tokens
                cached += output.stats.cached_tokens
    assert looked_up > 20 and cached > 100


def test_a_copy_is_drafted_far_past_a_drafters_block(rig):
    for draft in None, "dflash2":
        chunks = copying(rig.load("llama", draft), LETTERS, LETTERS, tree_budget=63)
        assert max(chunk.accepted for chunk in chunks) > 20
        assert len(chunks) <= 9


@pytest.mark.parametrize(
    "edited",
    [
        LETTERS[:30] + "_" + LETTERS[31:],
        LETTERS[:30] + "_-" + LETTERS[30:],
        LETTERS[:30] + "_" + LETTERS[35:],
    ],
    ids=["replaced", "inserted", "shortened"],
)
def test_a_copy_goes_on_where_it_left_off(edited, rig):
    """Later in the prompt, each letter is followed by others, so the newest short match is always wrong."""
    decoys = "".join(LETTERS[::step] for step in (-1, 2, 3)) + LETTERS[1::2] + LETTERS[::-1]
    chunks = copying(rig.load("llama", None), LETTERS + decoys, edited)
    texts = [chunk.text for chunk in chunks]
    after_the_edit = texts[max(i for i, text in enumerate(texts) if set(text) & set("_-")) + 1 :]
    assert len(after_the_edit) <= 4


def test_the_longest_match_beats_the_newest(rig):
    prompt = list(b"abcdefgh1 xyzfgh2 uvwxgh3 h4 abcdefg")
    options = {"speculation": "tree", "lookup_max": 1, "logit_bias": {ord("h"): 1000}, "max_tokens": 3}
    ((_, chunk), *_) = rounds(rig.load("llama", None), prompt, **options)
    assert chr(chunk.draft.tokens[1]) == "1"
    assert set(b"234") < set(chunk.draft.tokens)


def test_a_short_period_is_drafted_past_the_end_of_the_text(rig):
    chunks = copying(rig.load("llama", None), "abc" * 20, "abc" * 60)
    assert max(chunk.accepted for chunk in chunks) > 20


def test_the_targets_runners_up_are_drafted(rig):
    """The first request's row after token 5 is all that the second can know, besides its own token 5."""
    generator = rig.load("llama", None)
    (row,) = generator.generate([9, 5], **DEFAULTS | {"max_tokens": 1}, logprobs=8).logprobs
    options = {"speculation": "tree", "lookup_max": 1, "logit_bias": {5: 1000}, "max_tokens": 3}
    ((_, chunk), *_) = rounds(generator, [200], **options)
    assert set(chunk.draft.tokens[1:]) == {token for token, _ in row.top} | {5}
    assert chunk.draft.tokens[1] == row.token


def test_a_common_token_is_drafted_after_a_new_one(rig):
    """Each letter is new, so neither a match nor a remembered row knows what follows it."""
    chunks = copying(rig.load("llama", None), "?", "_".join(LETTERS[:30]), tree_budget=8)
    assert len(chunks) <= 36  # of 59 tokens


def test_the_next_tokens_probabilities_come_true(rig):
    generator, expected, accepted = rig.load("narrow llama", None), 0, 0
    for seed in range(8):
        options = SEEDED | {"seed": seed, "speculation": "tree", "lookup_max": 1, "max_tokens": 200}
        found = rounds(generator, random_prompt(8, seed), **options)
        for _, chunk in (
            found[:-1] if seed >= 4 else []
        ):  # This target is unlike any that the priors come from.
            expected += np.exp(chunk.draft.logprobs[1:]).sum() if chunk.draft else 0
            accepted += chunk.accepted
    assert accepted > 300
    assert expected == pytest.approx(accepted, rel=0.05)


def test_nothing_passes_between_salts(rig):
    def drafts(generator, salt):
        found = rounds(generator, PROMPT, speculation="tree", cache_salt=salt)
        trees = [(c.draft.tokens.tolist(), c.draft.logprobs.tolist()) for _, c in found if c.draft]
        return trees, found[-1][1].stats

    generator = rig.load("llama", None)
    first, cold = drafts(generator, "a")
    second, other = drafts(generator, "b")
    assert (second, other.cached_tokens) == (first, 0)
    _, warm = drafts(generator, "b")
    assert warm.rounds < cold.rounds / 2 and warm.cached_tokens

    # Sixteen salts are remembered.
    for others, remembered in (15, True), (16, False):
        for salt in range(others):
            generator.generate([1], max_tokens=1, cache_salt=str(salt))
        assert (drafts(generator, "b")[0] != first) == remembered


def test_evidence_adds_up_where_sources_agree(rig):
    """The function cannot tell its two guesses apart, and puts the wrong one first."""
    generator = rig.load(
        "llama", lambda tokens, budget: ([0, tokens[-1] + 1], [-1, -1]), spec_type="ngram-mod"
    )
    chunks = copying(generator, LETTERS[:26], LETTERS[:26], tree_budget=2, draft_max=1)
    assert all(chunk.draft.tokens[1] == chunk.draft.tokens[0] + 1 for chunk in chunks[3:-1])
    stats = chunks[-1].stats
    assert stats.sources["function"].accepted_tokens == stats.sources["lookup"].accepted_tokens == 13
    assert stats.accepted_tokens == 13


def test_stats_tell_the_sources_apart(rig):
    text = [*LETTERS.encode(), 10, *LETTERS.encode()]
    generator = rig.load("llama", scripted.AlwaysWrong(text), spec_type="lookup")
    stats = copying(generator, LETTERS, LETTERS)[-1].stats
    assert stats.sources["function"].drafted_tokens > stats.sources["function"].accepted_tokens == 0
    assert stats.drafted_tokens > stats.sources["lookup"].drafted_tokens >= stats.accepted_tokens > 40
    assert stats.as_dict()["lookup_accepted_tokens"] == stats.accepted_tokens


@pytest.mark.parametrize(
    ("options", "deepest"),
    [
        ({"draft_max": 3}, 3),
        ({"draft_max": 3, "lookup_max": 9}, 9),
        ({"speculation": "chain"}, 15),
        ({"speculation": "chain", "lookup_max": 20}, 20),
        ({"lookup_max": 0}, 0),
        ({"draft_p_min": 1}, 0),
    ],
    ids=str,
)
def test_the_lookup_keeps_to_its_limits(options, deepest, rig):
    chunks = copying(rig.load("llama", None), LETTERS * 2, LETTERS * 2, **options)
    assert max((chunk.draft.depths.max() for chunk in chunks if chunk.draft), default=0) == deepest


@pytest.mark.parametrize(
    ("draft", "spec_type", "sources"),
    [
        (None, None, ("lookup",)),
        (False, None, ()),
        (False, "ngram-cache", ("lookup",)),
        (None, "none", ()),
        ("dflash2", None, ("dflash2", "lookup")),
        ("dflash2", "draft-dflash", ("dflash2",)),
        ("dflash2", "draft-dflash,ngram-mod", ("dflash2", "lookup")),
        ("dflash2", ["ngram-map-k4v", "draft-dflash2"], ("dflash2", "lookup")),
        ("dflash2", "ngram-simple, ngram-map-k", ("dflash2", "lookup")),
        ("dflash2", "ngram-mod,none", ()),
        (scripted.Chain(), None, ("function",)),
    ],
)
def test_which_sources_are_used(draft, spec_type, sources, rig, recwarn):
    generator = rig.load("llama", draft, spec_type=spec_type)
    assert generator.info.draft_sources == sources
    assert tuple(generator.generate(PROMPT, max_tokens=2).stats.sources) == sources
    assert not recwarn


@pytest.mark.parametrize(
    ("spec_type", "named"),
    [
        ("draft-eagle3", "EAGLE-3"),
        ("ngram-mod,draft-lilicorr", "LiLiCorr"),
        ("ngram-other", "ngram-map-k4v"),
        ("", "a list of"),
        ("draft-dflash,draft-dspark", "one drafter"),
        ("draft-dflash,ngram-mod", "the drafter is missing"),
    ],
)
def test_a_bad_spec_type_is_refused_by_name(spec_type, named, rig):
    with pytest.raises(ValueError, match=named):
        rig.load("llama", None, spec_type=spec_type)
