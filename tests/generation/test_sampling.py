"""Sampling, penalties, grammars and log-probabilities: right when plain, and the same when drafted."""

import json
import math
from collections import Counter

import numpy as np
import pytest

from tests.generation.plain import DEFAULTS, SEEDED
from tests.generation.rig import finish, random_prompt, target
from tests.support import scripted
from tests.support.reference.layers import log_softmax, ranking
from tests.support.reference.noise import pick
from tests.support.reference.target import forward
from tests.support.tokenizer import EOS, VOCAB

PROMPT = random_prompt(20)
UNFILTERED = {"temperature": 1.0, "seed": 3, "top_k": 0, "min_p": 0}
SETTINGS = [
    UNFILTERED,
    UNFILTERED | {"temperature": 0.3, "seed": 2**63 + 5},
    UNFILTERED | {"temperature": 3.0, "top_k": 4},
    UNFILTERED | {"temperature": 3.0, "top_k": 1000},
    UNFILTERED | {"temperature": 3.0, "top_p": 0.6},
    UNFILTERED | {"temperature": 3.0, "min_p": 0.2},
    UNFILTERED | {"top_k": 3, "logit_bias": {5: 9.0, 97: -math.inf, 99: -2.0}},
    {"repeat_penalty": 1.8},
    {"repeat_penalty": 0.5, "repeat_last_n": 6},
    {"presence_penalty": 3.0, "repeat_last_n": 4},
    {"presence_penalty": -4.0},
    {"frequency_penalty": 0.7, "repeat_last_n": -1},
    UNFILTERED | {"top_k": 5, "repeat_penalty": 1.3, "presence_penalty": 1.0, "frequency_penalty": 1.0},
]


def reference_pick(
    logits,
    before,
    *,
    temperature=0,
    seed=0,
    top_k=0,
    top_p=1,
    min_p=0,
    logit_bias=(),
    repeat_last_n=64,
    repeat_penalty=1,
    presence_penalty=0,
    frequency_penalty=0,
):
    logits = logits.copy()
    for token in logit_bias:
        logits[token] += logit_bias[token]
    for token, count in Counter(before if repeat_last_n < 0 else before[-repeat_last_n:]).items():
        logits[token] *= repeat_penalty if logits[token] <= 0 else 1 / repeat_penalty
        logits[token] -= presence_penalty + count * frequency_penalty
    ids = ranking(logits)[: top_k or None]
    shares = np.exp(log_softmax(logits[ids]))
    ids = ids[((np.cumsum(shares) - shares < top_p) | (top_p == 1)) & (shares >= min_p * shares[0])]
    return pick(logits[ids], ids, temperature, seed, len(before))


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_each_setting_plain_and_drafted(options, rig):
    plain = rig.plain("narrow llama")
    text = plain.text(PROMPT, **options)
    logits = forward(target("narrow llama").as_checkpoint(), text).logits
    places = range(len(PROMPT), len(text))
    misses = [i for i in places if text[i] != reference_pick(logits[i - 1], text[:i], **options)]
    assert len(misses) <= (0 if rig.exact else 2)
    assert text != plain.text(PROMPT)

    script = scripted.SideBranch(text, depths=(1, 3), decoy_length=3)
    generator = rig.load("narrow llama", script)
    assert plain.compare(generator, PROMPT, speculation="tree", draft_max=5, **options).stats.accepted_tokens


def test_the_defaults_are_llama_cpps(rig):
    generator, options = rig.plain().generator, {"max_tokens": 24, "seed": 1, "cache_prompt": False}
    spelled_out = generator.generate(PROMPT, temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, **options)
    assert generator.generate(PROMPT, **options).tokens == spelled_out.tokens
    assert generator.generate(PROMPT, temperature=None, top_k=None, **options).tokens == spelled_out.tokens


def test_a_request_without_a_seed_draws_one_and_tells_it(rig):
    plain = rig.plain()
    first, second = (plain.generator.generate(PROMPT, **DEFAULTS | {"temperature": 1}) for _ in range(2))
    assert first.seed != second.seed
    assert first.tokens != second.tokens
    plain.check(first, PROMPT, temperature=1, seed=first.seed)


def test_the_first_tokens_follow_the_targets_probabilities(rig):
    """The second token is picked in a drafted round, and the draft favours one of its three values."""
    prompt, model, temperature, samples = PROMPT[:4], target("llama").as_checkpoint(), 0.7, 400

    def shares(tokens):
        logits = forward(model, tokens).logits[-1]
        best = ranking(logits)[:3]
        return dict(zip(best.tolist(), np.exp(log_softmax(logits[best] / temperature)), strict=True))

    after = {token: shares([*prompt, token]) for token in shares(prompt)}
    expected = {(a, b): samples * p * q for a, p in shares(prompt).items() for b, q in after[a].items()}
    generator = rig.load("llama", lambda tokens, _: list(after.get(tokens[-1], []))[1:2], n_parallel=16)
    options = {"temperature": temperature, "top_k": 3, "top_p": 1, "min_p": 0, "speculation": "tree"}
    requests = [generator.submit(prompt, max_tokens=3, seed=seed, **options) for seed in range(samples)]
    finish(generator)

    outputs = [request.result() for request in requests]
    counts = Counter(tuple(output.tokens[:2]) for output in outputs)
    chi_square = sum((counts[pair] - count) ** 2 / count for pair, count in expected.items())
    assert chi_square < 26.1  # 8 degrees of freedom, p = 0.001
    assert 0 < sum(output.stats.accepted_tokens for output in outputs) < samples


@pytest.mark.parametrize("sampling", [{}, SEEDED], ids=["greedy", "seeded"])
def test_a_forbidden_token_drafted_at_each_place(sampling, rig):
    """Ids that differ by one are never both allowed, so each spoiled token is forbidden."""
    plain, options = rig.plain(), {"grammar": 'root ::= ([aceg] [2468]){8} "."'} | sampling
    output = plain.generate(PROMPT, **options)
    assert set(output.text[:16:2]) <= set("aceg")
    assert set(output.text[1::2]) <= set("2468")
    assert (output.text[16:], output.tokens[-1], output.finish_reason) == (".", EOS, "stop")

    chain, tree = scripted.Chain(PROMPT + output.tokens), scripted.SideBranch(PROMPT + output.tokens)
    chained, branched = rig.load("llama", chain), rig.load("llama", tree)
    for place in range(1, 6):
        chain.spoil_at, tree.depths = place, (place,)
        plain.compare(chained, PROMPT, speculation="chain", draft_max=5, **options)
        plain.compare(branched, PROMPT, speculation="tree", draft_max=5, **options)


def test_a_json_schema(rig):
    properties = {"on": {"type": "boolean"}, "n": {"type": "integer", "minimum": 3, "maximum": 40}}
    schema = {"type": "object", "properties": properties, "required": ["on", "n"]}
    generator = rig.load("llama", "dflash2")
    for given in schema, json.dumps(schema):
        options = {"json_schema": given, "max_tokens": 200, "logit_bias": dict.fromkeys(b" \t\n", -9)}
        output = rig.plain().compare(generator, PROMPT, speculation="tree", tree_budget=4, **options)
        value = json.loads(output.text)
        assert value.keys() == {"on", "n"}
        assert type(value["on"]) is bool
        assert 3 <= value["n"] <= 40


def test_a_request_with_no_token_left_fails_alone(rig):
    generator = rig.load("llama", "dflash2", n_parallel=2)
    stuck = generator.submit(PROMPT, grammar='root ::= "ab"', ignore_eos=True, speculation="chain")
    rig.plain().compare(generator, PROMPT, speculation="tree", tree_budget=4, max_tokens=8)
    assert "".join(stuck.poll()) == "ab"
    with pytest.raises(ValueError, match="no token"):
        stuck.result()


def test_logprobs_come_only_when_asked_for(rig):
    plain = rig.plain()
    assert plain.generate(PROMPT).logprobs is None
    assert [own.top for own in plain.generate(PROMPT, logprobs=0, max_tokens=2).logprobs] == [[], []]
    (own,) = plain.generate(PROMPT, logprobs=100, max_tokens=1, **UNFILTERED).logprobs
    assert len(own.top) == 100
    assert own.logprob == pytest.approx(dict(own.top)[own.token])


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"temperature": -0.1}, ValueError, "temperature must be from 0"),
        ({"temperature": math.nan}, ValueError, "temperature"),
        ({"temperature": "hot"}, TypeError, "temperature"),
        ({"top_k": -1}, ValueError, "top_k"),
        ({"top_k": 1.5}, TypeError, "top_k"),
        ({"top_k": 2**40}, ValueError, "top_k"),
        ({"top_p": 1.01}, ValueError, "top_p must be from 0 to 1"),
        ({"min_p": -1}, ValueError, "min_p"),
        ({"repeat_penalty": 0}, ValueError, "repeat_penalty"),
        ({"repeat_last_n": -2}, ValueError, "repeat_last_n"),
        ({"presence_penalty": math.inf}, ValueError, "presence_penalty"),
        ({"frequency_penalty": -1e9}, ValueError, "frequency_penalty"),
        ({"seed": 2**64}, ValueError, "seed"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"logprobs": 101}, ValueError, "logprobs must be from 0 to 100"),
        ({"logit_bias": {VOCAB: 1}}, ValueError, "logit_bias"),
        ({"logit_bias": {1: math.nan}}, ValueError, "logit_bias"),
        ({"logit_bias": [1, 2]}, TypeError, "logit_bias"),
        ({"max_tokens": -2}, ValueError, "max_tokens"),
        ({"stop": [""]}, ValueError, "stop"),
        ({"stop": [1]}, TypeError, "stop"),
        ({"grammar": "root ::= ("}, ValueError, "grammar"),
        ({"grammar": 'start ::= "a"'}, ValueError, "root"),
        ({"grammar": 'root ::= root "a"'}, ValueError, "grammar"),
        ({"grammar": "root ::= " + "(" * 100_000}, ValueError, "grammar nests"),
        ({"json_schema": "{"}, ValueError, "json_schema"),
        ({"json_schema": {"type": "colour"}}, ValueError, "json_schema"),
        ({"json_schema": "[" * 100_000}, ValueError, "json_schema nests"),
        ({"json_schema": {}, "grammar": 'root ::= "a"'}, ValueError, "not both"),
        ({"speculation": "fast"}, ValueError, "speculation"),
        ({"speculation": "chain"}, ValueError, "no drafter"),
        ({"draft_max": -1}, ValueError, "draft_max"),
        ({"draft_p_min": 2}, ValueError, "draft_p_min"),
        ({"tree_budget": 0}, ValueError, "tree_budget"),
        ({"tree_budget": 65}, ValueError, "max_tree_budget.* 64"),
        ({"tools": [{}]}, ValueError, "tools"),
        ({"tfs_z": 0.9}, TypeError, "tfs_z"),
    ],
    ids=lambda value: str(value)[:40] if isinstance(value, dict) else "",
)
def test_a_bad_option_is_refused_by_name(options, error, named, rig):
    generator = rig.plain().generator
    for call in generator.generate, generator.stream, generator.submit:
        with pytest.raises(error, match=named):
            call(PROMPT, **options)
    assert not generator.step()
