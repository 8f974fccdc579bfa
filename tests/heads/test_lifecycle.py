"""What every head promises about its memory, its cached graphs and threads."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pydflash
from tests.heads import subjects
from tests.heads.subjects import every_call, every_head


@every_head
def test_parking_and_invalidating(make, placement):
    subject = make()
    head, inputs = subject.head(**placement), subject.inputs(3)
    expected, generations = subject.run(head, inputs), [head.generation]

    head.invalidate()
    generations.append(head.generation)
    assert head.cached_graphs == 0
    np.testing.assert_equal(subject.run(head, inputs), expected)

    for _ in range(2):
        head.park()
        generations.append(head.generation)
        head.park()
        assert head.parked and head.cached_graphs == head.scratch_bytes == 0
        with pytest.raises(RuntimeError, match="parked"):
            subject.run(head, inputs)
        head.unpark()
        generations.append(head.generation)
        head.unpark()
        assert not head.parked
        np.testing.assert_equal(subject.run(head, inputs), expected)
    assert (np.diff(generations) > 0).all()


@pytest.mark.gpu_alone
@pytest.mark.parametrize("path", ["fused", "ggml"])
def test_parking_frees_the_gpu(path, gpu):
    def free():
        return next(device.memory_free for device in pydflash.devices() if device.name == gpu)

    codebook = np.zeros((2**17, 8), np.float16)
    head, projection = np.zeros((2**17, 1024), np.float16), np.zeros((8, 1024), np.float16)
    selector = pydflash.Selector(head, projection, codebook, codebook, device=gpu, path=path)
    selector.select_chain(np.ones((8, 1024), np.float32), 0)
    before = free()
    selector.park()
    assert free() - before >= head.nbytes


def test_scores_outlive_their_selector(placement):
    subject = subjects.selector()
    selector, (first, second) = subject.head(**placement), subject.inputs(2)["hidden"]
    scores = selector.score_candidates(first, 1)
    expected = scores.ids.copy(), scores.topk([], 1)
    selector.score_candidates(second, 2)
    assert np.array_equal(scores.pred[0], subject.weights["predecessor_codebook"][1])
    np.testing.assert_allclose(scores.hproj, first[1:] @ subject.weights["hidden_projection"].T, atol=0.02)
    selector.park()
    del selector
    gc.collect()
    np.testing.assert_equal((scores.ids, scores.topk([], 1)), expected)
    assert len(pydflash.build_tree(scores, 9)) == 10


@every_head
def test_heads_of_one_shape_never_share_a_graph(make, placement):
    pair = make(0), make(1)
    inputs, kept = pair[0].inputs(2), pair[0].head(**placement)
    expected = [subject.run(subject.head(**placement), inputs)[0] for subject in pair]
    assert not np.array_equal(*expected)
    for turn in range(20):
        subject = pair[turn % 2]
        assert np.array_equal(subject.run(subject.head(**placement), inputs)[0], expected[turn % 2])
        assert np.array_equal(subject.run(kept, inputs)[0], expected[0])


@every_head
def test_host_weights_are_copied(make, placement):
    subject = make()
    weights, inputs = {name: array.copy() for name, array in subject.weights.items()}, subject.inputs(2)
    head = subject.build(weights, **placement)
    expected = subject.run(head, inputs)
    for array in weights.values():
        array[:] = 0
    head.park()
    head.unpark()
    np.testing.assert_equal(subject.run(head, inputs), expected)
    assert head.weight_bytes >= 0.9 * sum(array.nbytes for array in weights.values())


@every_head
def test_the_graph_cache_is_bounded(make, device):
    subject = make()
    head, counts = subject.head(device=device, path="ggml"), []
    expected = subject.run(head, subject.inputs(1))
    for batch in range(2, pydflash.MAX_CACHED_GRAPHS + 8):
        subject.run(head, subject.inputs(batch))
        counts.append(head.cached_graphs)
    assert counts[0] > 0 and max(counts) <= pydflash.MAX_CACHED_GRAPHS
    np.testing.assert_equal(subject.run(head, subject.inputs(1)), expected)


@every_call
def test_scratch_does_not_grow_with_the_batch(make, placement):
    subject = make()
    head = subject.head(**placement)
    subject.run(head, subject.inputs(448))
    scratch = head.scratch_bytes
    subject.run(head, subject.inputs(2 * 448))
    assert 0 < head.scratch_bytes < 1.1 * scratch  # A shorter last part may add a graph.


@every_head
@pytest.mark.parametrize("n_threads", [1, 3])
def test_the_count_of_threads_changes_nothing(make, n_threads):
    subject = make()
    heads = subject.head(device="cpu"), subject.head(device="cpu", n_threads=n_threads)
    np.testing.assert_equal(*(subject.run(head, subject.inputs(9)) for head in heads))


@every_head
def test_threads_share_a_head_while_it_is_parked_and_restored(make, placement):
    subject = make()
    head, inputs = subject.head(**placement), [subject.inputs(batch) for batch in (1, 2, 5)]
    expected = [subject.run(head, batch) for batch in inputs]

    def work(turn):
        if turn % 10 == 9:
            head.invalidate()
            head.park()
            head.unpark()
        try:
            np.testing.assert_equal(subject.run(head, inputs[turn % 3]), expected[turn % 3])
        except RuntimeError as error:
            assert "parked" in str(error)
            return False
        return True

    with ThreadPoolExecutor(4) as pool:
        assert any(list(pool.map(work, range(60))))


def test_other_threads_run_during_a_call():
    """Only while the GIL is released can another thread see the output half written."""
    subject = subjects.selector()
    head, inputs = subject.head(device="cpu", n_threads=1), subject.inputs(2000)
    out, done, seen = np.full((2000, 8), -7, np.int32), threading.Event(), set()

    def watch():
        while not done.wait(1e-4):
            seen.add(tuple(token != -7 for token in out[::1999, 1].tolist()))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        try:
            for _ in range(50):  # A busy machine may not run the other thread during one call.
                out[::1999] = -7
                head.select_chains(**inputs, out=out)
                if (True, False) in seen:
                    break
        finally:
            done.set()
    assert (True, False) in seen


@every_head
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"device": "tpu"}, "tpu"),
        ({"device": "cuda:99"}, "cuda:99|GPU"),
        ({"path": "fast"}, "fast"),
        ({"n_threads": -1}, "n_threads"),
    ],
)
def test_bad_placements_are_refused_by_name(make, options, named):
    with pytest.raises(ValueError, match=named):
        make().head(**options)


def test_a_missing_gpu_is_an_error_and_not_a_fallback():
    if len(pydflash.devices()) > 1:
        pytest.skip("needs a machine without a GPU")
    assert subjects.selector().head().device == "cpu"
    with pytest.raises(ValueError, match=r"(?i)gpu|cuda"):
        subjects.selector().head(device="cuda")
