"""One rank of test_distributed.py. It runs every check, and writes each one's traceback or None as JSON."""

import json
import sys
import traceback
from datetime import timedelta
from functools import partial
from itertools import accumulate
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import pydflash
from pydflash import distributed
from tests.heads import markov_case
from tests.heads.checks import assert_close
from tests.heads.frameworks import converter, to_numpy
from tests.heads.selector_case import random_case
from tests.support import drafters, targets
from tests.support.weights import RandomWeights

VOCAB = 333
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def splits():
    """This rank's ids when slices are even, when the first is smaller than top_k, and when one is empty."""
    world, rank = dist.get_world_size(), dist.get_rank()
    yield distributed.vocab_slice(VOCAB)
    for sizes in [3, 200], [0, 100], [VOCAB, 0], [150, 0]:
        bounds = [0, *accumulate(sizes[: world - 1]), VOCAB]
        yield range(bounds[rank], bounds[rank + 1])


def sliced(array, ids, axis=0):
    """This rank's part, padded with what would win if it were read."""
    part = np.take(array, np.array(ids, int), axis)
    return np.concatenate([part, 100 + np.take(array, [0, 1], axis)], axis) if len(ids) % 2 else part


def selector(weights, ids=None, **options):
    ids = distributed.vocab_slice(VOCAB) if ids is None else ids
    return distributed.Selector(sliced(weights[0], ids), *weights[1:], ids=ids, **options)


def assert_same(ours, theirs):
    for i, pair in enumerate(zip(ours, theirs, strict=True)):
        assert_close(*map(to_numpy, pair), 1e-4, f"result {i}")


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


@check
def selectors_equal_the_whole_one(device, folder):
    case = random_case(vocab=VOCAB, hidden=64)
    options = {"output_multiplier": 0.7, "soft_cap": 9.0, "device": device}
    whole, (hidden, anchors) = pydflash.Selector(*case.weights, **options), case.inputs(70)
    sequences, logits = np.arange(70), hidden @ case.weights[0].T
    draws = np.full(70, 0.8, np.float32), sequences, sequences + 5
    for ids, states in zip(splits(), [converter("torch", device)(hidden), hidden] * 3, strict=False):
        head = selector(case.weights, ids, **options)
        assert_same(head.select_chains(states, anchors), whole.select_chains(hidden, anchors))
        assert_same([head.select_chain(states[0], 7)], [whole.select_chain(hidden[0], 7)])
        assert_same(head.sample_chains(states, anchors, *draws), whole.sample_chains(hidden, anchors, *draws))
        chains = head.select_from_logits(sliced(logits, ids, axis=2), hidden, anchors)
        assert_same(chains, whole.select_from_logits(logits, hidden, anchors))
        ours, theirs = head.score_candidates(states[0], 7, 0.6), whole.score_candidates(hidden[0], 7, 0.6)
        assert_same((ours.ids, ours.logprobs, ours.succ), (theirs.ids, theirs.logprobs, theirs.succ))
        assert_same([pydflash.build_tree(ours).tokens], [pydflash.build_tree(theirs).tokens])


@check
def quantised_and_ggml_fallback_selectors_agree_with_float64(device, folder):
    case, ids = random_case("q8_0", VOCAB), distributed.vocab_slice(VOCAB)
    rows = pydflash.Quantized(case.weights[0].data[ids.start : ids.stop], "q8_0")
    for path in "fused", "ggml":
        case.check(
            distributed.Selector(rows, *case.weights[1:], ids=ids, device=device, path=path), sequences=9
        )


@check
def markov_chains_equal_the_whole_one(device, folder):
    for kind in markov_case.KINDS:
        case = markov_case.Case(kind, output_multiplier=0.7, soft_cap=9.0)
        whole, cache = case.build(device=device), np.zeros((6, 5, VOCAB), np.float32)
        for ids in splits():
            head = distributed.MarkovChain(
                case.w1, sliced(case.w2, ids), **case.options, ids=ids, device=device
            )
            for inputs in case.inputs(6), case.inputs(6) | markov_case.sampling(6):
                part = inputs | {"base_logits": sliced(inputs["base_logits"], ids, axis=2)}
                own = np.zeros((6, 5, len(ids)), np.float32)
                assert_same(head.run(**part, logits_cache=own), whole.run(**inputs, logits_cache=cache))
                assert_same(own, cache[..., ids.start : ids.stop])


@check
def arctic_speculators_equal_the_whole_one(device, folder):
    hidden, last_tokens = RandomWeights(1).normal(40, 128), np.arange(40)
    lstm, mlp = (
        drafters.arctic(vocab=VOCAB).save(folder / "lstm"),
        drafters.arctic("mlp", vocab=VOCAB, tied=False),
    )
    for build in [
        lambda module, **options: module.ArcticSpeculator.load(lstm, head_type="q8_0", **options),
        lambda module, **options: module.ArcticSpeculator(mlp.tensors, n_predict=3, **options),
    ]:
        whole = build(pydflash, device=device)
        for ids in splits():
            head = build(distributed, ids=ids, device=device)
            for batch in 2, 40:
                arguments = hidden[:batch], last_tokens[:batch], 3
                assert_same(head.propose(*arguments), whole.propose(*arguments))


@check
def a_loaded_selector_takes_its_own_slice(device, folder):
    target, hidden = targets.tiny(), RandomWeights(1).normal(8, 128)
    files = target.save(folder / "target.gguf"), drafters.dflash2().save(folder / "draft")
    head = distributed.Selector.load(*files, ids=distributed.vocab_slice(len(target.head)), device=device)
    whole = pydflash.Selector.load(*files, device=device)
    assert_same([head.select_chain(hidden, 7)], [whole.select_chain(hidden, 7)])
    ids = distributed.vocab_slice(len(target.head))
    head = distributed.Selector.load(draft=files[1], lm_head=sliced(target.head, ids), ids=ids, device=device)
    assert_same([head.select_chain(hidden, 7)], [whole.select_chain(hidden, 7)])


@check
def a_loaded_markov_chain_takes_its_own_slice(device, folder):
    file = drafters.dspark(vocab=VOCAB, mask_token=0).save(folder / "dspark")
    base_logits, ids = RandomWeights(1).normal(2, 5, VOCAB), distributed.vocab_slice(VOCAB)
    head = distributed.MarkovChain.load(file, ids=ids, device=device)
    whole = pydflash.MarkovChain.load(file, device=device)
    assert_same(head.run(sliced(base_logits, ids, axis=2), [3, 4]), whole.run(base_logits, [3, 4]))


@check
def ties_go_to_the_lower_id_when_all_logits_are_negative(device, folder):
    """Tokens 2 and 332 are best, on the first and last ranks, and all others tie behind them."""
    rows, zeros = np.full((VOCAB, 64), -2, np.float32), np.zeros((VOCAB, 64), np.float32)
    rows[[2, 332]] = -1
    tensors = drafters.arctic("mlp", vocab=VOCAB).tensors
    tensors |= {"head.0.weight": rows, "ln.0.bias": tensors["ln.0.bias"] + 10}
    hidden = np.ones((3, 64), np.float32)
    hidden[2] = np.nan
    for ids in splits():
        options = {"ids": ids, "device": device}
        scores = selector([rows, zeros[:64], zeros, zeros], top_k=6, **options).score_candidates(hidden, 0)
        assert scores.ids.tolist() == [[2, 332, 0, 1, 3, 4], [0, 1, 2, 3, 4, 5]]
        chain = distributed.MarkovChain(zeros + 1, sliced(rows, ids), **options)
        assert chain.run(sliced(np.zeros((1, 2, VOCAB), np.float32), ids, axis=2), [0]).tokens.tolist() == [
            [2, 2]
        ]
        speculator = distributed.ArcticSpeculator(tensors, n_predict=3, **options)
        assert speculator.propose(np.ones((1, 128), np.float32), [0], 3).tolist() == [[2, 2, 2]]


@check
def a_pick_costs_one_all_gather(device, folder):
    ids, case, chain = distributed.vocab_slice(VOCAB), random_case(vocab=VOCAB, hidden=64), markov_case.Case()
    head, (hidden, anchors) = selector(case.weights, device=device), case.inputs(32)
    markov = distributed.MarkovChain(chain.w1, sliced(chain.w2, ids), ids=ids, device=device)
    tensors = drafters.arctic("mlp", vocab=VOCAB, hidden=64).tensors
    arctic = distributed.ArcticSpeculator(tensors, n_predict=3, ids=ids, device=device)
    for call, expected in [
        (partial(head.select_chains, hidden, anchors), 1),
        (partial(head.select_chain, hidden[0], 0), 1),
        (partial(head.score_candidates, hidden[0], 0), 1),
        (partial(markov.run, sliced(chain.inputs(2)["base_logits"], ids, axis=2), [1, 2]), 5),
        (partial(arctic.propose, hidden[0], anchors[:8], 3), 3),
    ]:
        call()
        with mock.patch.object(distributed, "dist", wraps=dist) as spy:
            call()
        assert [name for name, *_ in spy.method_calls] == ["all_gather"] * expected


@check
def weights_that_disagree_are_an_error_on_every_rank(device, folder):
    weights, ids = random_case(vocab=VOCAB, hidden=64).weights, distributed.vocab_slice(VOCAB)
    with pytest.raises(ValueError, match="follow each other"):
        selector(weights, ids[1:] if is_last() else ids, device=device)
    with pytest.raises((ValueError, TypeError), match="ids"):
        selector(weights, list(ids) if is_last() else ids, device=device)
    with pytest.raises(ValueError, match="top_k"):
        selector(weights, top_k=0 if is_last() else 16, device=device)
    if dist.get_world_size() == 1:
        return
    for changed, options, named in [
        (random_case(vocab=VOCAB, hidden=32).weights, {}, "lm_head"),
        (random_case(vocab=VOCAB, hidden=64, rank=16).weights, {}, "hidden_projection"),
        ([*weights[:3], -weights[3]], {}, "successor_codebook"),
        (weights, {"top_k": 8}, "top_k: rank 0 has 16, .* has 8"),
        (weights, {"soft_cap": 5.0}, "soft_cap"),
    ]:
        with pytest.raises(ValueError, match=f"disagree on {named}"):
            selector(changed, **options, device=device) if is_last() else selector(weights, device=device)


@check
def calls_that_disagree_are_an_error_on_every_rank(device, folder):
    case = random_case(vocab=VOCAB, hidden=64)
    head, (hidden, anchors) = selector(case.weights, device=device), case.inputs(200)
    on_device, good = converter("torch", device), partial(head.select_chains, hidden[:2], anchors[:2])
    tensors = drafters.arctic("mlp", vocab=VOCAB, hidden=64).tensors
    arctic = distributed.ArcticSpeculator(
        tensors, n_predict=3, ids=distributed.vocab_slice(VOCAB), device=device
    )
    expected = good()
    faults = [
        (partial(head.select_chains, hidden[:2, :, :63], anchors[:2]), "hidden"),
        (partial(head.select_chains, on_device(hidden[:2]), on_device(np.array([0, VOCAB]))), "last_token"),
        (partial(head.select_chains, hidden[:2], "anchors"), "last_tokens"),
        (partial(head.select_chains, hidden[:2], anchors[:2], out=np.zeros(3, np.int32)), "out"),
        (partial(head.select_chains, hidden[:2]), "last_tokens"),
    ]
    disagreements = [
        (partial(head.select_chains, hidden, anchors), "disagree on hidden"),
        (partial(head.select_chains, hidden[:2, :5], anchors[:2]), "disagree on hidden"),
        (partial(head.select_chains, hidden[:0], anchors[:0]), "hidden"),
        (partial(head.select_chains, hidden[:2], anchors[2:4]), "disagree on last_tokens"),
        (partial(head.score_candidates, hidden[0], 0), "disagree on the call"),
        (partial(arctic.propose, hidden[0], anchors[:8], 3), "disagree on the call"),
    ]
    for bad, named in faults + disagreements * (dist.get_world_size() > 1):
        with pytest.raises((ValueError, TypeError), match=named):
            bad() if is_last() else good()
        assert_same(good(), expected)

    if is_last():
        head.park()
    with pytest.raises((RuntimeError, ValueError), match="parked"):
        good()
    head.unpark()
    assert_same(good(), expected)


@check
def a_subgroup_shards_among_its_own_ranks(device, folder):
    members = list(range(dist.get_world_size()))[-2:]
    group, case = dist.new_group(members), random_case(vocab=VOCAB, hidden=64)
    if dist.get_rank() in members:
        case.check(selector(case.weights, distributed.vocab_slice(VOCAB, group), group=group, device=device))


@check
def out_is_filled_and_with_nccl_in_a_cuda_graph(device, folder):
    case, convert = random_case(vocab=VOCAB, hidden=64), converter("torch", device)
    head, (hidden, anchors) = selector(case.weights, device=device), map(convert, case.inputs(3))
    expected = head.select_chains(hidden, anchors)
    out = torch.zeros_like(expected)
    if dist.get_backend() == "nccl":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            head.select_chains(hidden, anchors, out=out)
        graph.replay()
    else:
        head.select_chains(hidden, anchors, out=out)
    assert torch.equal(out, expected)


def main(folder, backend, device, world, rank):
    timeout, results, own = timedelta(seconds=60), {}, Path(folder, rank)
    own.mkdir()
    dist.init_process_group(backend, Path(folder, "store").as_uri(), timeout, int(world), int(rank))
    for name, function in CHECKS.items():
        try:
            function(device, own)
            results[name] = None
        except (Exception, pytest.fail.Exception):
            results[name] = traceback.format_exc()
        (own / "results.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
