"""Seeded property tests over the heads' public calls."""

import contextlib

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import pydflash
from tests.heads import markov_case
from tests.heads.checks import COMMON_TYPES
from tests.heads.selector_case import random_case
from tests.heads.subjects import every_call
from tests.support.reference import tree as reference
from tests.support.reference.layers import ranking

quick = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
multipliers, caps = st.floats(0.1, 3), st.none() | st.floats(5, 30)


@st.composite
def types_and_widths(draw):
    type = draw(st.sampled_from(COMMON_TYPES))
    block = 256 if type.endswith("_k") else 32 if type.startswith("q") else 1
    return type, block * draw(st.integers(max(1, 16 // block), 520 // block))


@st.composite
def selectors(draw):
    (type, hidden), vocab = draw(types_and_widths()), draw(st.integers(1, 300))
    return random_case(type, vocab, hidden, rank=draw(st.integers(8, 70))).but(
        top_k=draw(st.integers(1, min(vocab, 64))), output_multiplier=draw(multipliers), soft_cap=draw(caps)
    )


@quick
@given(case=selectors(), sequences=st.integers(1, 9), q_len=st.integers(2, 20))
def test_any_selector_agrees_with_float64(case, sequences, q_len, placement):
    case.check(case.build(**placement), sequences, q_len)


@quick
@given(data=st.data(), rows=st.integers(1, 9), steps=st.integers(1, 9), vocab=st.integers(1, 300))
def test_any_markov_chain_agrees_with_float64(data, rows, steps, vocab, placement):
    kind, (type, rank) = data.draw(st.sampled_from(markov_case.KINDS)), data.draw(types_and_widths())
    case = markov_case.Case(
        kind, type, vocab, rank, output_multiplier=data.draw(multipliers), soft_cap=data.draw(caps)
    )
    top_k = data.draw(st.none() | st.integers(1, min(vocab, 64)))
    inputs = case.inputs(rows, steps) | markov_case.sampling(rows, steps)
    case.check(case.build(top_k=top_k, **placement), inputs, top_k)


@quick
@given(logits=arrays.arrays(np.float32, st.tuples(st.integers(1, 4), st.just(2), st.integers(1, 600))))
def test_any_floats_are_ranked_in_one_order(logits, placement):
    """Infinities, NaN, both zeros and many ties among them."""
    chain = pydflash.MarkovChain(*np.zeros((2, logits.shape[-1], 1), np.float32), **placement)
    assert np.array_equal(chain.run(logits, [0] * len(logits)).tokens, ranking(logits)[..., 0])


@quick
@given(
    hidden=arrays.arrays(np.float32, st.tuples(st.integers(2, 6), st.just(32))),
    budget=st.integers(1, 64),
    chain_seed=st.booleans(),
)
def test_any_hidden_states_give_a_sound_tree(hidden, budget, chain_seed, placement):
    selector = random_case("q8_0", vocab=50, hidden=32).but(top_k=4).build(**placement)
    tree = pydflash.build_tree(selector.score_candidates(hidden, 7), budget, chain_seed)
    assert 1 <= len(tree) <= budget + 1 and (tree.tokens[0], tree.parents[0]) == (7, -1)
    assert set(tree.tokens) | set(selector.select_chain(hidden, 7)) <= set(range(50))
    assert (tree.parents < np.arange(len(tree))).all()
    assert len(set(zip(tree.parents, tree.tokens, strict=True))) == len(tree)
    assert np.array_equal(tree.mask, reference.tree_mask(tree.parents))
    assert np.array_equal(pydflash.reconstruct_indices_from_tree_mask(tree.mask[None], [0])[0], tree.depths)


@quick
@given(data=st.data(), batch=st.integers(1, 3), size=st.integers(1, 40))
def test_any_mask_gives_the_reference_indices(data, batch, size):
    mask = data.draw(arrays.arrays(bool, (batch, size, size)))
    indices = pydflash.reconstruct_indices_from_tree_mask(mask, np.arange(batch))
    np.testing.assert_equal(
        tuple(indices), reference.reconstruct_indices_from_tree_mask(mask, np.arange(batch))
    )


@every_call
def test_any_argument_is_taken_or_refused_and_does_no_harm(make, device):
    subject = make()
    head, inputs = subject.head(device=device), subject.inputs(2)
    expected = subject.run(head, inputs)

    @settings(quick, max_examples=100)
    @given(data=st.data(), name=st.sampled_from(list(inputs)))
    def attempt(data, name):
        shapes = st.just(inputs[name].shape) | arrays.array_shapes(min_dims=0, max_dims=4, min_side=0)
        dtypes = st.just(inputs[name].dtype) | arrays.scalar_dtypes()
        value = data.draw(arrays.arrays(dtypes, shapes) | st.none() | st.integers() | st.lists(st.integers()))
        with contextlib.suppress(ValueError, TypeError):
            tokens = subject.run(head, inputs | {name: value})[0]
            assert tokens.min(initial=0) >= 0 and tokens.max(initial=0) < 333

    attempt()
    np.testing.assert_equal(subject.run(head, inputs), expected)
