"""A prompt's log-probabilities are the bits that its tokens got when they were generated."""

import math

import numpy as np
import pytest

from tests.generation.plain import DEFAULTS
from tests.generation.rig import DRAFTER_ALONE, N_CTX, finish, random_prompt, rounds, target
from tests.generation.test_step_drafters import small, with_mtp
from tests.support.hooks import kernels
from tests.support.reference.layers import log_softmax
from tests.support.reference.target import forward

SAMPLED = {"temperature": 1.5, "seed": 3, "ignore_eos": True, "logprobs": 3}


@pytest.mark.parametrize(
    ("name", "draft", "options"),
    [
        ("llama", False, {}),
        ("llama", False, {"max_tree_budget": 0}),
        ("narrow llama", "window", {"n_batch": 24}),
        ("narrow sliding", "dflash", {"n_ubatch": 16}),
        ("narrow hybrid", "last layer", {}),
        ("narrow mellum", "arctic", {}),
    ],
)
def test_scores_are_the_bits_of_generation(name, draft, options, rig):
    generator, prompt = rig.load(name, draft, **options), random_prompt(40)
    output = generator.generate(prompt, max_tokens=150, **SAMPLED)
    whole = generator.score(prompt + output.tokens, top_logprobs=3)
    assert [entry.token for entry in whole.logprobs] == prompt[1:] + output.tokens
    assert whole.logprobs[39:] == output.logprobs and whole.stats.cached_tokens == 0
    # The tokens before the scored ones come from the cache, from a prefill, or in the chain's own pass.
    for start in 100, 7:
        for salt in "", f"new {start}":
            text = prompt + output.tokens
            part = generator.score(text[:start], text[start:], top_logprobs=3, cache_salt=salt)
            assert part.logprobs == whole.logprobs[start - 1 :]


def test_scores_are_numpys(rig):
    text = random_prompt(80)
    expected = log_softmax(forward(target("llama").as_checkpoint(), text).logits)[np.arange(79), text[1:]]
    found = [entry.logprob for entry in rig.plain().generator.score(text).logprobs]
    assert found == pytest.approx(expected, abs=1e-3 if rig.exact else 0.1)


@pytest.mark.parametrize("name", ["llama", "sliding", "hybrid"])
def test_ggmls_kernels_score_within_rounding(name, rig):
    texts = [random_prompt(length, seed=length) for length in (90, 30, 2)]
    with kernels(False):
        generator = rig.load(name, "dflash2" if name == "llama" else False, n_parallel=3)
    outputs = generator.generate_batch(texts, prompt_logprobs=0, max_tokens=2)
    for text, output in zip(texts, outputs, strict=True):
        ours = [entry.logprob for entry in rig.plain(name).generator.score(text).logprobs]
        assert [entry.logprob for entry in output.prompt_logprobs] == pytest.approx(
            ours, abs=1e-3 if rig.exact else 0.1
        )


@pytest.mark.parametrize("draft", ["window", "arctic", "small model", "mtp"])
def test_a_scored_prompt_goes_on_with_the_same_text_and_drafts(draft, rig, tmp_path):
    name = "narrow qwen3"
    if draft == "small model":
        draft = small("hybrid").save(tmp_path / "small.gguf")
    elif draft == "mtp":
        name, draft = with_mtp().save(tmp_path / "mtp.gguf"), None
    options = DRAFTER_ALONE | {"speculation": "chain", "repeat_penalty": 1.3, "cache_prompt": False}
    generator, prompt = rig.load(name, draft), random_prompt(100)

    def trace(**more):
        return [
            (chunk.tokens, chunk.draft and [*chunk.draft.tokens])
            for _, chunk in rounds(generator, prompt, **options, **more)
        ]

    assert trace(prompt_logprobs=1) == trace()


def test_scoring_shares_steps_with_other_requests_and_can_be_cancelled(rig):
    generator, long = rig.load("narrow llama", "dflash2", n_parallel=3), random_prompt(400, seed=1)
    running = generator.submit(random_prompt(5), **DEFAULTS | {"speculation": "off"})
    scored, dropped = (generator.submit(long, prompt_logprobs=2, max_tokens=0) for _ in range(2))
    for _ in range(3):
        generator.step()
    assert len(running.poll()) == 3 and 0 < scored.progress.processed <= 3 * 65  # a round's rows a step
    dropped.cancel()
    finish(generator)
    rig.plain("narrow llama").check(running.result(), random_prompt(5))
    alone = rig.plain("narrow llama").generator.score(long, top_logprobs=2)
    assert scored.result().prompt_logprobs == alone.logprobs and scored.result().tokens == []


def test_the_choices_of_a_question_share_its_cache(rig):
    generator, question = rig.load(), random_prompt(50)
    cached = [generator.score(question, [choice, 9]).stats.cached_tokens for choice in (5, 6)]
    assert cached == [0, 49]


def test_a_continuation_is_tokenized_with_its_prompt(rig):
    generator = rig.plain().generator
    [merged] = next(
        tokens for text in ("th", "in", "he", "er") if len(tokens := generator.tokenize(text)) == 1
    )
    first, second = generator.detokenize([merged])
    score = generator.score(f"1{first}", f"{second}2")
    assert [entry.token for entry in score.logprobs] == [merged, ord("2")]
    assert score.perplexity == pytest.approx(math.exp(-sum(entry.logprob for entry in score.logprobs) / 2))
    chat = [{"role": "user", "content": "Hi"}]
    assert generator.score(chat, "12").logprobs == generator.score(generator.encode(chat), [49, 50]).logprobs


@pytest.mark.parametrize(
    ("arguments", "options", "named"),
    [
        (([5],), {}, "first token has no"),
        (("abc", ""), {}, "continuation is empty"),
        (([], [5, 6]), {}, "first token"),
        (([5], [10**6]), {}, "a token of the prompt"),
        (([5] * N_CTX,), {}, "context"),
        (([5, 6],), {"top_logprobs": 101}, "from 0 to 100"),
    ],
)
def test_a_bad_text_is_refused(arguments, options, named, rig):
    with pytest.raises(ValueError, match=named):
        rig.plain().generator.score(*arguments, **options)
