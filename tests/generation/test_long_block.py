"""A DFlash2 drafter at twice its block, which `auto` runs after a draft that was right to its end."""

import pytest

import pydflash
from tests.generation.rig import DRAFTER_ALONE, dflash, dflash2, random_prompt
from tests.generation.test_auto import TiledMachine
from tests.generation.test_default_pair import default_target  # noqa: F401  It is a fixture.
from tests.support.hooks import hooks

PROMPT = random_prompt(20)
GREEDY = {"temperature": 0} | DRAFTER_ALONE


@pytest.fixture
def depths(rig, tmp_path):
    """The depth of each round's draft, from a drafter that knows one token, which the target must write."""

    def depths(model, prompts=1, **options):
        token = int(model.tensors["d2t"][0])
        with hooks(tiles=True):
            generator = rig.load("llama", model.save(tmp_path / "drafter"), n_parallel=2)
        options |= GREEDY | {"max_tokens": 200, "logit_bias": {token: 1000}}
        chunks, _ = TiledMachine(row=0.001).run(generator, [PROMPT] * prompts, **options)
        assert {own for chunk in chunks for own in chunk.tokens} == {token}
        return [chunk.accepted for chunk in chunks]

    return depths


def test_a_draft_that_is_right_to_its_end_is_followed_by_a_longer_one(depths):
    found = depths(dflash2(draft_vocab=1, top_k=1))
    first_long = next(place for place, depth in enumerate(found) if depth > 7)
    assert found[first_long - 1] == 7 and max(found) == 15 and found[-4:-1] == [15] * 3


@pytest.mark.parametrize(
    ("options", "deepest"),
    [({"draft_max": 10}, 10), ({"draft_max": 7}, 7), ({"speculation": "tree"}, 7), ({"prompts": 2}, 7)],
    ids=str,
)
def test_only_auto_goes_deeper_for_a_lone_request_and_within_draft_max(depths, options, deepest):
    assert max(depths(dflash2(draft_vocab=1, top_k=1), **options)) == deepest


def test_plain_dflash_keeps_its_block(depths):
    assert max(depths(dflash(draft_vocab=1))) == 7


@pytest.mark.slow
@pytest.mark.usefixtures("default_target")
def test_the_bundled_drafter_is_right_past_its_trained_depth(device):
    prompt = [{"role": "user", "content": "Write a Python function that merges two sorted lists."}]
    with hooks(tiles=True):
        generator = pydflash.Generator(device=device, n_ctx=256, n_threads=1, max_tree_budget=15)
    chunks, _ = TiledMachine(row=0.001).run(generator, [prompt], **GREEDY, max_tokens=64)
    assert max(chunk.accepted for chunk in chunks) > 7
