"""Any order of submitting, stepping and cancelling gives each request the text that it gets alone.

PYDFLASH_TEST_EXAMPLES asks for a longer search.
"""

import os
import random

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.generation.plain import DEFAULTS
from tests.generation.rig import MODES, finish, random_prompt
from tests.support.hooks import ticking_clock
from tests.support.scripted import Chain, wrong

N_CTX = 96
EXAMPLES = int(os.environ.get("PYDFLASH_TEST_EXAMPLES", 20))

OPTIONS = st.fixed_dictionaries(
    {"speculation": st.sampled_from(MODES[::-1]), "max_tokens": st.sampled_from([12, 30, 3, 1, 0])},
    optional={
        "tree_budget": st.integers(1, 11),
        "draft_max": st.integers(0, 9),
        "draft_p_min": st.just(0.3),
        "temperature": st.just(0.9),
        "repeat_penalty": st.just(1.4),
        "stop": st.sampled_from(["e", "ab"]),
        "cache_prompt": st.booleans(),
        "logprobs": st.just(1),
    },
)


class RandomTrees(Chain):
    """Drafts trees of any shape, in which most first children hold the true token."""

    def __init__(self):
        super().__init__()
        self.random = random.Random(0)

    def __call__(self, tokens, budget):
        truth = self.truth(tokens, budget)
        nodes, parents, depths = [], [], {-1: 0}
        for node in range(self.random.randint(0, len(truth))):
            parent = node - 1 if self.random.random() < 0.7 else self.random.randrange(-1, node)
            token = truth[depths[parent]]
            nodes.append(token if self.random.random() < 0.75 else wrong(token))
            parents.append(parent)
            depths[node] = depths[parent] + 1
        return nodes, parents


class Machine(RuleBasedStateMachine):
    def __init__(self, rig):
        super().__init__()
        self.rig, self.script, self.asked = rig, RandomTrees(), []

    @initialize(
        name=st.sampled_from(["sliding", "hybrid", "llama"]),
        draft=st.sampled_from([None, None, "window", "dspark", "arctic", "last layer"]),
        n_parallel=st.sampled_from([3, 2, 1]),
        n_batch=st.sampled_from([16, 512]),
        n_ubatch=st.sampled_from([12, 512]),
    )
    def load(self, name, draft, **sizes):
        name = f"narrow {name}" if draft else name
        self.plain = self.rig.plain(name, n_ctx=N_CTX)
        self.generator = self.rig.load(name, draft or self.script, n_ctx=N_CTX, max_tree_budget=16, **sizes)

    @rule(earlier=st.integers(0, 9), cut=st.integers(0, 40), added=st.integers(0, 30), options=OPTIONS)
    def submit(self, earlier, cut, added, options):
        """The prompt goes on from a part of an earlier text."""
        texts = self.script.texts
        text = texts[earlier % len(texts)] if texts else random_prompt(30)
        prompt = [*text[: max(1, len(text) - cut)], *random_prompt(added, len(texts))][: N_CTX - 1]
        options = options | {"seed": len(texts)}
        if options["speculation"] == "tree" and self.generator.info.tree_refusal:
            options["speculation"] = "chain"
        texts.insert(0, self.plain.text(prompt, **options))
        self.asked.append((self.generator.submit(prompt, **DEFAULTS | options), prompt, options))

    @precondition(lambda self: self.asked)
    @rule(steps=st.integers(1, 12))
    def step(self, steps):
        for _ in range(steps):
            self.generator.step()

    @precondition(lambda self: len(self.asked) > 1)
    @rule(place=st.integers(0, 9))
    def cancel(self, place):
        if not self.asked[place % len(self.asked)][0].done:
            self.asked.pop(place % len(self.asked))[0].cancel()

    def teardown(self):
        if self.asked:
            finish(self.generator)
        for request, prompt, options in self.asked:
            chunks, output = request.poll(), request.result()
            self.plain.check(output, prompt, **options)
            assert "".join(chunks) == output.text
            assert output.stats.cached_tokens < output.stats.prompt_tokens == len(prompt)
            assert output.stats.accepted_tokens <= output.stats.drafted_tokens


def test_any_order_of_requests(rig):
    limits = settings(
        max_examples=EXAMPLES,
        stateful_step_count=14,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking takes minutes
        suppress_health_check=list(HealthCheck),
    )
    with ticking_clock():
        run_state_machine_as_test(seed(0)(lambda: Machine(rig)), settings=limits)
