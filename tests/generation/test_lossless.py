"""However a text is drafted and verified, it is plain decoding's."""

import dataclasses
import math

import numpy as np
import pytest

import pydflash
from tests.generation.plain import DEFAULTS, SEEDED, Plain
from tests.generation.rig import KINDS, MODES, finish, random_prompt, rounds, target
from tests.support import scripted
from tests.support.hooks import ticking_clock
from tests.support.reference.layers import log_softmax
from tests.support.reference.target import forward

PROMPT = random_prompt(20)
TARGETS = ["llama", "sliding", "featureless", "hybrid"]


@pytest.mark.parametrize("name", ["llama", "qwen3", "tied"])
def test_off_is_the_numpy_target(name, rig):
    plain = rig.plain(name)
    output = plain.generate(PROMPT, logprobs=5)
    logits = forward(target(name).as_checkpoint(), PROMPT + output.tokens).logits[len(PROMPT) - 1 : -1]
    for own, expected in zip(output.logprobs, log_softmax(logits), strict=True):
        ids, values = map(list, zip(*own.top, strict=True))
        assert (own.token, own.logprob) == pytest.approx(own.top[0])
        np.testing.assert_allclose(values, expected[ids], atol=1e-3 if rig.exact else 0.1)
        np.testing.assert_allclose(values, np.sort(expected)[:-6:-1], atol=1e-3 if rig.exact else 0.1)
    assert [own.token for own in output.logprobs] == output.tokens == plain.generate(PROMPT).tokens


def test_the_comparison_allows_only_near_ties(rig):
    plain = Plain(rig.plain().generator, slack=0.2)
    output = plain.generate(PROMPT, logprobs=2)
    gaps = [own.top[0][1] - own.top[1][1] for own in output.logprobs]

    def with_the_runner_up_at(i):
        return dataclasses.replace(output, tokens=[*output.tokens[:i], output.logprobs[i].top[1][0]])

    assert not plain.check(with_the_runner_up_at(np.argmin(gaps)), PROMPT)
    with pytest.raises(AssertionError, match="no near tie"):
        plain.check(with_the_runner_up_at(np.argmax(gaps)), PROMPT)


@pytest.mark.parametrize(
    ("name", "draft"),
    [("narrow qwen3", kind) for kind in KINDS]
    + [("narrow hybrid", draft) for draft in ("dflash2", "dspark rnn", "arctic", "last layer")]
    + [("narrow sliding", "window"), ("narrow llama", "dspark gated")],
)
def test_every_mode_with_every_drafter(name, draft, rig):
    generator, accepted = rig.load(name, draft), 0
    for mode in MODES:
        for sampling in {}, SEEDED | {"logprobs": 5}:
            options = {"speculation": mode, "tree_budget": 12, "max_tokens": 16} | sampling
            with ticking_clock():
                stats = rig.plain(name).compare(generator, PROMPT, **options).stats
            assert (stats.drafted_tokens == 0) == (mode == "off")
            accepted += stats.accepted_tokens
    assert accepted


@pytest.mark.parametrize("name", TARGETS)
def test_a_chain_spoiled_at_each_depth(name, rig):
    plain = rig.plain(name)
    script = scripted.Chain(plain.text(PROMPT, logprobs=5))
    generator = rig.load(name, script)
    for script.spoil_at in range(1, 9):
        output = generator.generate(PROMPT, **DEFAULTS, speculation="chain", draft_max=7, logprobs=5)
        assert plain.check(output, PROMPT, logprobs=5)
        assert output.stats.rounds == math.ceil(23 / script.spoil_at)
        assert output.stats.accepted_tokens == 23 - output.stats.rounds
        assert output.stats.tokens_per_round == 23 / output.stats.rounds


@pytest.mark.parametrize("name", TARGETS)
def test_the_truth_on_a_side_branch(name, rig):
    plain = rig.plain(name)
    script = scripted.SideBranch(plain.text(PROMPT, logprobs=5))
    generator = rig.load(name, script)
    for script.depths, script.decoy_length in [((1,), 1), ((2,), 4), ((5,), 2), ((1, 2, 3, 4, 5), 3)]:
        output = generator.generate(PROMPT, **DEFAULTS, speculation="tree", draft_max=5, logprobs=5)
        assert plain.check(output, PROMPT, logprobs=5)
        assert output.stats.rounds == 4


@pytest.mark.parametrize(("mode", "option"), [("chain", "draft_max"), ("tree", "tree_budget")])
def test_every_width_to_64(mode, option, rig):
    script = scripted.Chain() if mode == "chain" else scripted.SideBranch(depths=range(1, 64, 2))
    generator, plain = rig.load("llama", script), rig.plain()
    for width in range(1, 65):
        options = {"max_tokens": 8 + width // 8 * 8 + 3, "logprobs": 1}
        script.texts, script.spoil_at = [plain.text(PROMPT, max_tokens=160)], width
        request = generator.submit(PROMPT, **DEFAULTS | options, speculation=mode, **{option: width})
        finish(generator)
        widest = max(len(chunk.draft or [0]) for chunk in request.poll()) - 1
        assert plain.check(request.result(), PROMPT, **options)
        assert widest == width


@pytest.mark.parametrize("n_parallel", [1, 8])
def test_a_tree_of_255_leaves(n_parallel, rig):
    """All of the budget goes to children of the anchor. The true one is the first, or the last."""
    plain, places = rig.plain(), iter([0, 254] * 4)
    text = plain.text(PROMPT)

    def bush(tokens, budget):
        others = [token for token in range(256) if token != text[len(tokens)]][: budget - 1]
        others.insert(next(places), text[len(tokens)])
        return others, [-1] * budget

    generator = rig.load("llama", bush, n_parallel=n_parallel, max_tree_budget=255)
    output = plain.compare(generator, PROMPT, speculation="tree", tree_budget=255, max_tokens=7)
    assert output.stats.accepted_tokens == 3


@pytest.mark.parametrize("name", ["llama", "sliding", "hybrid"])
@pytest.mark.parametrize(("n_batch", "n_ubatch"), [(1, 1), (7, 512), (17, 17), (512, 1), (512, 7)])
def test_batches_smaller_than_the_prompt_or_the_tree(name, n_batch, n_ubatch, rig, recwarn):
    plain = rig.plain(name)
    script = scripted.SideBranch(plain.text(PROMPT, logprobs=1), depths=(2, 3), decoy_length=3)
    generator = rig.load(name, script, n_batch=n_batch, n_ubatch=n_ubatch)
    assert len(recwarn) == bool(generator.info.chain_refusal)
    for budget in 1, 22, 64:
        options = {"speculation": "tree", "tree_budget": budget, "draft_max": 4, "logprobs": 1}
        if budget >= (min(n_batch, n_ubatch) if name == "sliding" else n_batch):
            with pytest.raises(ValueError, match=r"n_u?batch"):
                generator.submit(PROMPT, **options)
        else:
            plain.compare(generator, PROMPT, **options)
    plain.compare(generator, PROMPT, speculation="auto" if recwarn else "chain", logprobs=1)


@pytest.mark.parametrize("type", ["f16", "q8_0", "q4_0"])
def test_a_quantised_pair(type, rig, tmp_path):
    file = target("narrow llama").save(tmp_path / "target.gguf", type.upper())
    draft = pydflash.formats.convert(rig.draft_folder("dflash2"), tmp_path / "draft.gguf", type=type)
    generator, plain = rig.load(file, draft), rig.plain(file)
    for mode in "chain", "tree":
        for sampling in {}, SEEDED:
            plain.compare(generator, PROMPT, speculation=mode, logprobs=2, **sampling)


@pytest.mark.parametrize(
    "options",
    [{"flash_attn": True}, {"flash_attn": False}, {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}],
    ids=str,
)
def test_llama_cpps_attention_options(options, rig):
    plain = rig.plain(slack=0.15, **options)
    script = scripted.SideBranch(plain.text(PROMPT, logprobs=1), depths=(1, 3), decoy_length=2)
    plain.compare(rig.load("llama", script, **options), PROMPT, speculation="tree", draft_max=4, logprobs=1)


def test_chunks_tell_what_each_round_did(rig):
    generator = rig.load("narrow qwen3", "dflash2")
    found = rounds(generator, PROMPT, speculation="tree", tree_budget=15)
    for before, chunk in found[:-1]:
        draft, node = chunk.draft, 0
        assert draft.tokens[0] == before[-1]
        assert chunk.accepted == len(chunk.tokens) - 1
        for token in chunk.tokens[:-1]:
            (node,) = np.flatnonzero((draft.parents == node) & (draft.tokens == token))
        assert chunk.tokens[-1] not in draft.tokens[draft.parents == node]
        assert chunk.finish_reason is None

    chunks, stats = [chunk for _, chunk in found], found[-1][1].stats
    assert chunks[-1].finish_reason == "length"
    assert (stats.prompt_tokens, stats.tokens, stats.rounds) == (len(PROMPT), 24, len(chunks))
    assert stats.accepted_tokens == sum(chunk.accepted for chunk in chunks) > 0
    assert stats.drafted_tokens == sum(len(chunk.draft) - 1 for chunk in chunks if chunk.draft)
    assert 0 < stats.draft_seconds + stats.verify_seconds <= stats.decode_seconds
    assert stats.tokens_per_second == 23 / stats.decode_seconds
