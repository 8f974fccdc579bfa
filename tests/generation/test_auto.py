"""What "auto" does depends on timings, so these tests count only what any machine's load leaves standing."""

import time

import pytest

from tests.generation.plain import DEFAULTS
from tests.generation.rig import random_prompt, rounds
from tests.support import scripted

PROMPT = random_prompt(20)
# With every token forced, rounding cannot part the text from the script on any device.
FORCED = {"logit_bias": {7: 1000}, "speculation": "auto"}
TEXT = PROMPT + [7] * 4000


def drafted_share(found):
    return sum(chunk.draft is not None for _, chunk in found) / len(found)


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_drafting_stops_while_drafts_are_wrong_and_resumes_when_they_turn_good(name, rig):
    script = scripted.AlwaysWrong(TEXT)
    generator = rig.load(name, script, n_ctx=len(TEXT), max_tree_budget=16)
    assert drafted_share(rounds(generator, PROMPT, **FORCED, max_tokens=200)[60:]) < 0.2

    script.right = True
    chunks = generator.stream(PROMPT, **FORCED, temperature=0)
    assert any(chunk.stats.accepted_tokens > 50 for chunk in chunks)


def test_a_slow_and_wrong_drafter_is_seldom_called(rig):
    script = scripted.AlwaysWrong(TEXT)
    generator = rig.load("llama", lambda *arguments: time.sleep(0.01) or script(*arguments))
    generator.generate(PROMPT, **FORCED, temperature=0, max_tokens=300)
    assert 0 < script.calls < 100


@pytest.mark.parametrize("n_parallel", [1, 4])
def test_a_right_drafter_is_used(n_parallel, rig):
    generator = rig.load("llama", scripted.Chain(TEXT), n_parallel=n_parallel)
    outputs = generator.generate_batch([PROMPT] * n_parallel, **FORCED, temperature=0, max_tokens=200)
    assert all(output.stats.accepted_tokens > 10 for output in outputs)


def test_auto_keeps_to_the_limits_it_is_given(rig):
    script = scripted.SideBranch(TEXT, depths=(2,))
    found = rounds(rig.load("llama", script), PROMPT, **FORCED, draft_max=2, tree_budget=5, max_tokens=60)
    drafts = [chunk.draft for _, chunk in found if chunk.draft]
    assert max(draft.depths.max() for draft in drafts) == 2
    assert max(map(len, drafts)) <= 6


@pytest.mark.parametrize(("name", "options"), [("hybrid", {}), ("llama", {"max_tree_budget": 0})])
def test_without_trees_auto_drafts_chains_and_tree_says_why(name, options, rig):
    generator = rig.load(name, "dflash2", **options)
    drafts = [chunk.draft for _, chunk in rounds(generator, PROMPT, max_tokens=12) if chunk.draft]
    assert drafts
    assert all(draft.depths[-1] == len(draft) - 1 for draft in drafts)
    with pytest.raises(ValueError, match=generator.info.tree_refusal):
        generator.generate(PROMPT, **DEFAULTS, speculation="tree")
