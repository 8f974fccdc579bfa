"""A warm generator gives the text and the drafts of a cold one, and reads less."""

import pytest

from tests.generation.expected import assert_same_drafts, paths_of
from tests.generation.plain import DEFAULTS
from tests.generation.rig import DRAFTER_ALONE, finish, random_prompt
from tests.support import scripted

PAIRS = [
    ("narrow llama", "window"),
    ("narrow llama", "last layer"),
    ("narrow llama", "arctic"),
    ("narrow qwen3", "dspark"),
    ("narrow sliding", "mixed layers"),
    ("narrow hybrid", "window"),
]


class Turns:
    """Asks one generator again and again, and a second one from nothing each time."""

    def __init__(self, rig, name, draft, **options):
        self.rig, self.plain = rig, rig.plain(name)
        self.warm, self.cold = (rig.load(name, draft, **options) for _ in range(2))
        self.mode = "chain" if self.warm.info.tree_refusal else "tree"

    def ask(self, prompt, **options):
        """How many tokens were cached, and the text."""
        options = {"speculation": self.mode, "tree_budget": 8, "max_tokens": 6, "logprobs": 1} | options
        options |= DRAFTER_ALONE
        request = self.warm.submit(prompt, **DEFAULTS | options)
        finish(self.warm)
        drafts, output = [paths_of(chunk.draft) for chunk in request.poll()][:4], request.result()
        if self.plain.check(output, prompt, **options) and options["speculation"] != "off":
            chunks = self.cold.stream(prompt, **DEFAULTS | options | {"cache_prompt": False})
            expected = [paths_of(next(chunks).draft) for _ in drafts]
            if self.rig.exact:
                assert_same_drafts(drafts, expected, exact=True)
            else:
                self.compared.append((drafts[1], expected[1]))
        return output.stats.cached_tokens, prompt + output.tokens

    def __enter__(self):
        self.compared = []
        return self

    def __exit__(self, error, *_):
        if self.compared and not error:
            assert_same_drafts(*zip(*self.compared, strict=True), exact=False)


@pytest.mark.parametrize(("name", "draft"), PAIRS)
def test_a_conversation(name, draft, rig):
    with Turns(rig, name, draft) as turns:
        cached, text = turns.ask(random_prompt(40))
        assert cached == 0
        for turn, mode in enumerate([turns.mode, "off", "chain", turns.mode]):
            before = len(text)
            cached, text = turns.ask(text + random_prompt(4 * turn, seed=turn + 1), speculation=mode)
            assert cached == before - 1


@pytest.mark.parametrize(("name", "draft"), PAIRS)
def test_rewinds(name, draft, rig):
    """The first answer is longer than any window. A recurrent state goes back only to its checkpoint."""
    prompt, recurrent = random_prompt(50), "hybrid" in name
    with Turns(rig, name, draft) as turns:
        turns.ask(prompt, max_tokens=60 if rig.exact else 300, speculation="off")
        assert turns.ask(prompt)[0] >= 30
        assert turns.ask(prompt[:47] + random_prompt(30, seed=1))[0] >= 30
        assert turns.ask(prompt[:20] + random_prompt(40, seed=2))[0] == (0 if recurrent else 20)
        assert turns.ask(prompt[:10])[0] <= 9
        assert turns.ask(prompt[:1])[0] == 0
        assert turns.ask(prompt)[0] <= 1
        assert turns.ask(prompt, cache_prompt=False)[0] == 0


@pytest.mark.parametrize("name", ["narrow llama", "narrow hybrid"])
def test_a_prompt_that_was_cancelled_halfway(name, rig):
    prompt = random_prompt(100)
    with Turns(rig, name, "window", n_batch=32) as turns:
        turns.ask(prompt[:50])
        request = turns.warm.submit(prompt)
        turns.warm.step()
        request.cancel()
        assert turns.ask(prompt[:90])[0] > 50
        turns.ask(prompt[:60])


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_a_request_goes_to_the_lane_that_knows_its_prefix(name, rig):
    generator, plain = rig.load(name, n_parallel=3), rig.plain(name)
    prompts = [random_prompt(30, seed) for seed in range(3)]
    texts = [prompt + plain.compare(generator, prompt, max_tokens=3).tokens for prompt in prompts]
    for text in reversed(texts):
        assert plain.compare(generator, [*text, 5], max_tokens=3).stats.cached_tokens == 32


@pytest.mark.parametrize("n_ubatch", [8, 512])
def test_rejected_drafts_push_no_key_out_of_the_targets_window(n_ubatch, rig):
    """llama.cpp reuses the cells behind a window, which a draft moves forward for the length of a pass."""
    plain, options = rig.plain("sliding"), {"max_tokens": 50, "logprobs": 1}
    prompts = [random_prompt(length, seed=length) for length in (30, 5, 14, 9)]
    script = scripted.Chain(*(plain.text(prompt, **options) for prompt in prompts), spoil_at=3)
    generator = rig.load("sliding", script, n_ctx=100, n_parallel=3, n_ubatch=n_ubatch, max_tree_budget=16)
    outputs = generator.generate_batch(prompts, **DEFAULTS | options, speculation="chain", draft_max=15)
    for prompt, output in zip(prompts, outputs, strict=True):
        plain.check(output, prompt, **options)
