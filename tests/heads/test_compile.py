"""Calls inside `torch.compile`. The backend traces as Inductor does, but needs no C++ compiler."""

import numpy as np
import pytest

import pydflash
from tests.heads import subjects
from tests.heads.frameworks import converter
from tests.heads.subjects import every_call
from tests.support import drafters
from tests.support.tokenizer import VOCAB
from tests.support.weights import RandomWeights

torch = pytest.importorskip("torch")


@pytest.fixture
def convert(device):
    torch.compiler.reset()
    return converter("torch", device)


def compiled(function, fullgraph=True):
    return torch.compile(function, fullgraph=fullgraph, backend="aot_eager")


def assert_equal(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)


@every_call
def test_a_call_stays_in_one_graph_for_any_head_and_batch(make, convert, device):
    subject = make()

    def step(head, inputs):
        main = next(iter(inputs))
        return [result + 1 for result in subject.run(head, inputs | {main: 2 * inputs[main]})]

    heads, fast = [make(seed).head(device=device) for seed in range(2)], compiled(step)
    for head, batch in (heads[0], 2), (heads[1], 3), (heads[1], 5):
        inputs = {name: convert(array) for name, array in subject.inputs(batch).items()}
        assert_equal(fast(head, inputs), step(head, inputs))


def test_numbers_lists_and_buffers(convert, device):
    selector, chain = subjects.selector().head(device=device), subjects.markov().head(device=device)
    hidden = convert(subjects.selector().inputs(2)["hidden"])
    inputs = {name: convert(array) for name, array in subjects.markov().inputs(2).items()}
    mask = convert(np.tri(3, dtype=bool)[None])

    def step(anchor, temperature):
        out, cache = hidden.new_zeros(8, dtype=torch.int64), hidden.new_zeros(2, 5, 333)
        selector.select_chain(hidden[0], anchor, out=out)
        steps = chain.run(**inputs | {"temperatures": temperature}, logits_cache=cache, top_k=None)
        sampled = selector.sample_chains(hidden, [anchor, 4], temperature, [1, 2], [9, 9])
        from_logits = selector.select_from_logits(hidden[0].repeat(1, 3)[:, :333], hidden[0], anchor)
        links = pydflash.reconstruct_indices_from_tree_mask(mask.flatten(), out[:1])
        return out, cache, steps.tokens, sampled.probabilities, from_logits, links.positions

    fast = compiled(step)
    for arguments in (3, 0.5), (7, 1.25), (11, 0.75):
        assert_equal(fast(*arguments), step(*arguments))


@pytest.mark.usefixtures("private_cache")
def test_a_whole_round_runs_between_graphs(convert, device, tmp_path):
    file, table = drafters.dflash2().save(tmp_path), RandomWeights(5).normal(VOCAB, 128)
    backbone = pydflash.Backbone(file, table, device=device)
    selector, head = pydflash.Selector.load(draft=file, lm_head=table, device=device), convert(table)

    def step(features, anchor):
        backbone.reset()
        backbone.append(features * 2)
        scores = selector.score_candidates(backbone.blocks(torch.tensor([anchor], device=device))[0], anchor)
        own = pydflash.TreeScores.from_top_k(anchor, scores.ids, scores.logprobs)
        trees = pydflash.build_tree(scores, 9), pydflash.build_tree(own, 9)
        paths = [pydflash.verify(tree, head[tree.tokens] @ head.T) for tree in trees]
        return [tree.tokens.tolist() for tree in trees], paths

    features, fast = convert(RandomWeights(6).normal(10, 256)), compiled(step, fullgraph=False)
    for anchor in 3, 4:
        assert fast(features, anchor) == step(features, anchor)
