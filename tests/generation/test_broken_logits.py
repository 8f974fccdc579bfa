"""A NaN in the target's logits is an error, never a token."""

import numpy as np
import pytest

from tests.generation.plain import DEFAULTS, SEEDED
from tests.generation.rig import finish, random_prompt
from tests.support import scripted, targets
from tests.support.hooks import kernels
from tests.support.tokenizer import MASK

PROMPT = random_prompt(20)


def damaged(folder, tensor, place, value=np.nan):
    model = targets.tiny()
    model.tensors[tensor][place] = value
    return model.save(folder / "damaged.gguf")


@pytest.mark.parametrize("ours", [True, False], ids=["ours", "ggml"])
@pytest.mark.parametrize(
    "damage",
    [
        ("blk.1.ffn_down.weight", (0, 0)),
        ("output.weight", (299, 0)),
        ("output.weight", np.s_[50:99, 0], np.inf),
    ],
    ids=["every logit", "one logit", "infinity"],
)
def test_no_sampler_picks_a_token_from_broken_logits(damage, ours, rig, tmp_path):
    with kernels(ours):
        generator = rig.load(damaged(tmp_path, *damage))
    for options in (
        {},
        SEEDED,
        SEEDED | {"top_k": 0, "logprobs": 3},
        SEEDED | {"mirostat": 2},
        {"grammar": 'root ::= "a"'},
        {"logit_bias": {7: 1000}},
    ):
        with pytest.raises(RuntimeError, match="logits for position 20 are not finite"):
            generator.generate(PROMPT, **DEFAULTS | options)


@pytest.mark.parametrize("n_parallel", [1, 2])
def test_the_error_ends_only_its_own_request(n_parallel, rig, tmp_path):
    generator = rig.load(damaged(tmp_path, "token_embd.weight", MASK), n_parallel=n_parallel)
    broken, sound = (generator.submit(prompt, **DEFAULTS) for prompt in ([*PROMPT, 1, 2, MASK, 3], PROMPT))
    finish(generator)
    with pytest.raises(RuntimeError, match="not finite"):
        broken.result()
    rig.plain().check(sound.result(), PROMPT)


@pytest.mark.parametrize("cache", ["f16", "bf16", "q8_0", "q4_0"])
def test_a_nan_in_an_earlier_token_reaches_the_logits(cache, rig, tmp_path):
    file = damaged(tmp_path, "token_embd.weight", MASK)
    generator = rig.load(file, cache_type_k=cache, cache_type_v=cache)
    with pytest.raises(RuntimeError, match="not finite"):
        generator.generate([*PROMPT, MASK, *PROMPT], **DEFAULTS)


def test_a_nan_does_not_stay_in_llama_cpps_cache(rig, tmp_path):
    """Both slots hold a text when the broken request fails. The next request takes its slot."""
    with kernels(False):
        generator = rig.load(damaged(tmp_path, "token_embd.weight", MASK), n_parallel=2)
    other = random_prompt(25)[::-1]
    prompts = [other, [*PROMPT, MASK, *PROMPT], PROMPT]
    beside, broken, after = (generator.submit(prompt, **DEFAULTS) for prompt in prompts)
    finish(generator)
    with pytest.raises(RuntimeError, match="not finite"):
        broken.result()
    rig.plain(ours=False).check(beside.result(), other)
    rig.plain(ours=False).check(after.result(), PROMPT)


def test_a_nan_in_a_rejected_draft_is_no_error(rig, tmp_path):
    truth = scripted.Chain(rig.plain().text(PROMPT))
    file = damaged(tmp_path, "token_embd.weight", MASK)
    generator = rig.load(file, lambda tokens, budget: [*truth(tokens, budget - 1)[:2], MASK])
    assert rig.plain().compare(generator, PROMPT, speculation="chain").stats.accepted_tokens


def test_a_broken_score_is_an_error_of_its_own_request(rig, tmp_path):
    generator = rig.load(damaged(tmp_path, "token_embd.weight", MASK))
    with pytest.raises(RuntimeError, match="not finite"):
        generator.score([*PROMPT, MASK, *PROMPT])
    rig.plain().compare(generator, PROMPT)
