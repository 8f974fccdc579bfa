"""llama.cpp's other samplers, and their order: right when plain, and the same when drafted."""

import numpy as np
import pytest

from tests.generation.rig import random_prompt, target
from tests.support import scripted, targets
from tests.support.reference.layers import log_softmax, ranking
from tests.support.reference.noise import pick
from tests.support.reference.target import forward
from tests.support.tokenizer import EOS

PROMPT = random_prompt(20)
WARM = {"temperature": 2.0, "seed": 3, "top_k": 0, "min_p": 0}
USUAL_ORDER = ["dry", "top_n_sigma", "top_k", "typ_p", "top_p", "xtc", "temperature"]


def dry_penalties(before, multiplier, base=1.75, allowed=2):
    """For each token that would lengthen a repeat of the text's end."""
    penalties, before = {}, before[-64:]
    for place in range(1, len(before)):
        length = 0
        while length < place and before[place - 1 - length] == before[-1 - length]:
            length += 1
        if length >= allowed:
            penalty = multiplier * base ** (length - allowed)
            penalties[before[place]] = max(penalty, penalties.get(before[place], 0))
    return penalties


def reference_pick(logits, before, options):
    logits, ids = logits.copy(), ranking(logits)
    for name in options.get("samplers", USUAL_ORDER):
        ids = ids[ranking(logits[ids])]
        logs = log_softmax(logits[ids])
        shares, entropy = np.exp(logs), -np.exp(logs) @ logs
        if name == "dry" and "dry_multiplier" in options:
            for token, penalty in dry_penalties(before, options["dry_multiplier"]).items():
                logits[token] -= penalty
        elif name == "top_n_sigma" and "top_n_sigma" in options:
            ids = ids[logits[ids] >= logits[ids[0]] - options["top_n_sigma"] * logits[ids].std()]
        elif name == "top_k":
            ids = ids[: options.get("top_k", 40) or None]
        elif name == "typ_p" and "typical_p" in options:
            order = np.argsort(abs(logs + entropy))
            ids = ids[order[np.cumsum(shares[order]) - shares[order] <= options["typical_p"]]]
        elif name == "top_p" and "top_p" in options:
            ids = ids[np.cumsum(shares) - shares < options["top_p"]]
        elif name == "xtc" and "xtc_probability" in options:
            ids = ids[max(0, np.sum(shares >= options["xtc_threshold"]) - 1) :]
        elif name == "temperature" and not options.get("temperature"):
            ids = ids[:1]
        elif name == "temperature" and len(ids) > 1:
            spread = options.get("dynatemp_range", 0)
            logits /= options["temperature"] + spread * (2 * entropy / np.log(len(ids)) - 1)
    return pick(logits[ids], ids, 1.0, options.get("seed", 0), len(before))


def assert_drafts_change_nothing(rig, options):
    plain = rig.plain("narrow llama")
    script = scripted.SideBranch(plain.text(PROMPT, **options), depths=(1, 3), decoy_length=3)
    generator = rig.load("narrow llama", script)
    assert plain.compare(generator, PROMPT, speculation="tree", draft_max=5, **options).stats.accepted_tokens


@pytest.mark.parametrize(
    ("base", "change"),
    [
        (WARM, {"typical_p": 0.5}),
        (WARM, {"top_n_sigma": 1.5}),
        (WARM | {"top_k": 20}, {"top_n_sigma": 2.0}),
        (WARM | {"top_k": 8}, {"xtc_probability": 1.0, "xtc_threshold": 0.1}),
        ({"min_p": 0}, {"xtc_probability": 1.0, "xtc_threshold": 0.1}),
        ({"max_tokens": 60}, {"dry_multiplier": 3.0, "dry_sequence_breakers": []}),
        (WARM | {"top_k": 8}, {"dynatemp_range": 1.9}),
        (WARM | {"top_p": 0.6}, {"samplers": ["temperature", "top_p"]}),
        (WARM | {"top_k": 30, "top_p": 0.8}, {"samplers": ["top_p", "top_k"]}),
        ({"seed": 1}, {"samplers": []}),
    ],
    ids=str,
)
def test_a_sampler_plain_and_drafted(base, change, rig):
    if not rig.exact:
        pytest.skip("the filters run on the host, and rounding moves their borders")
    plain, options = rig.plain("narrow llama"), base | change
    text = plain.text(PROMPT, **options)
    logits = forward(target("narrow llama").as_checkpoint(), text).logits
    assert text[20:] == [reference_pick(logits[i - 1], text[:i], options) for i in range(20, len(text))]
    assert text != plain.text(PROMPT, **base)
    assert_drafts_change_nothing(rig, options)


@pytest.mark.parametrize(
    "change",
    [
        {"xtc_probability": 0.5, "xtc_threshold": 0.01},
        {"mirostat": 1},
        {"mirostat": 2, "mirostat_tau": 3.0},
        {"samplers": "ka", "adaptive_target": 0.1, "top_k": 20},
        {"samplers": ["top-k", "infill", "Temp"], "top_k": 3},
    ],
    ids=str,
)
def test_a_seed_fixes_the_samplers_that_draw_for_themselves(change, rig):
    plain, options = rig.plain("narrow llama"), WARM | {"seed": 2**32 - 1} | change
    assert plain.text(PROMPT, **options) != plain.text(PROMPT, **WARM | {"seed": options["seed"]})
    assert plain.text(PROMPT, **options) != plain.text(PROMPT, **options | {"seed": 4})
    assert_drafts_change_nothing(rig, options)


@pytest.mark.parametrize(
    "options",
    [
        {"samplers": ["top_z"]},
        {"samplers": "k" * 33},
        {"mirostat": 3},
        {"xtc_probability": 2},
        {"dry_multiplier": -1},
        {"dry_base": 0.5, "dry_multiplier": 1},
        {"dry_sequence_breakers": ["a"] * 65},
        {"typical_p": float("nan")},
        {"n_keep": -2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_value_is_named(options, rig):
    with pytest.raises(ValueError, match=next(iter(options)).removesuffix("s")):
        rig.plain().generator.submit(PROMPT, **options)


# At this temperature all tokens are about as probable, but for their biases.
FLAT_INFILL = {"samplers": ["temperature", "infill"], "temperature": 1000, "seed": 1, "max_tokens": 1}


def test_infill_sees_only_the_256_best_tokens(rig):
    """Its work grows with the square of their number. An end token that it sees wins, even if improbable."""
    for end_bias, expected in (50, EOS), (-50, 7):
        output = rig.plain().generate(PROMPT, **FLAT_INFILL, logit_bias={7: 5000, EOS: end_bias})
        assert output.tokens == [expected]


@pytest.mark.parametrize(
    "ban",
    [
        {"ignore_eos": True},
        {"logit_bias": {EOS: -np.inf}},
        {"logit_bias": {EOS: -100}},
        {"grammar": "root ::= [a-z]{30}"},
    ],
    ids=str,
)
def test_infill_never_writes_an_end_token_that_is_banned(ban, rig):
    """Where no token is probable, it would end the text."""
    options = FLAT_INFILL | {"max_tokens": 8}
    assert rig.plain().generate(PROMPT, **options).tokens == [EOS]
    tokens = rig.plain().generate(PROMPT, **options | ban).tokens
    assert len(tokens) == 8 and EOS not in tokens


def test_infill_is_refused_for_a_model_without_an_end_token(rig, tmp_path):
    model = targets.tiny()
    keys = model.metadata
    keys["tokenizer.ggml.tokens"][EOS] = "<|other|>"
    keys["tokenizer.ggml.model"], keys["tokenizer.ggml.unknown_token_id"] = (
        "rwkv",
        0,
    )  # It has no default one.
    del keys["tokenizer.ggml.eos_token_id"]
    with pytest.raises(ValueError, match="'infill' needs a model with a token that ends"):
        rig.load(model.save(tmp_path / "endless.gguf")).submit(PROMPT, **FLAT_INFILL)
