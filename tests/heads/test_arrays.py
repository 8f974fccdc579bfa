"""Arrays of every framework and layout are read rightly or refused, and GPU calls keep to their stream."""

import gc

import numpy as np
import pytest

import pydflash
from tests.heads import subjects
from tests.heads.checks import FLOATS, assert_close
from tests.heads.frameworks import converter, to_numpy
from tests.heads.selector_case import random_case
from tests.heads.subjects import every_call, every_head


@pytest.fixture(params=["torch", "cupy", "jax"])
def convert(request, device):
    if (request.param, device) == ("cupy", "cpu"):
        pytest.skip("CuPy has no host arrays")
    return converter(request.param, device)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def each(convert, arrays):
    return {name: convert(array) for name, array in arrays.items()}


def assert_results(results, expected):
    for i, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        assert_close(to_numpy(ours), theirs, 1e-5, f"result {i}")


@every_call
@pytest.mark.parametrize("dtype", FLOATS)
def test_results_come_back_in_the_inputs_framework(make, dtype, convert, device):
    subject = make()
    inputs = subject.inputs(3)
    main = next(iter(inputs))
    inputs[main] = inputs[main].astype(FLOATS[dtype])
    expected = subject.run(subject.head(device=device), inputs)

    head, inputs = subject.build(each(convert, subject.weights), device=device), each(convert, inputs)
    gc.collect()  # The head alone keeps its weights alive.
    results = subject.run(head, inputs)
    for result in results:
        assert type(result) is type(inputs[main]) and result.device == inputs[main].device
    assert_results(results, expected)


def test_scores_of_any_framework_build_a_tree(convert, device):
    subject = subjects.selector()
    selector, hidden = subject.head(device=device), subject.inputs(1)["hidden"][0]
    expected, scores = selector.score_candidates(hidden, 5), selector.score_candidates(convert(hidden), 5)
    for field in "ids", "logprobs", "hproj", "succ", "pred":
        assert_close(to_numpy(getattr(scores, field)), getattr(expected, field), 1e-5, field)
    assert np.array_equal(pydflash.build_tree(scores).tokens, pydflash.build_tree(expected).tokens)


def test_float64_and_lists_are_converted(placement):
    case = random_case(vocab=50, hidden=8)
    selector, (hidden, anchors) = case.build(**placement), case.inputs(2)
    expected = selector.select_chains(hidden, anchors)
    wide = pydflash.Selector(*(weights.astype(np.float64) for weights in case.weights), **placement)
    assert np.array_equal(wide.select_chains(hidden.astype(np.float64), anchors), expected)
    assert np.array_equal(selector.select_chains(hidden.tolist(), anchors.tolist()), expected)
    assert np.array_equal(selector.select_chains(hidden.astype(">f4"), anchors.astype(">i4")), expected)


def misaligned(array, convert):
    return convert(np.concatenate([array.ravel()[:1], array.ravel()]))[1:].reshape(array.shape)


def padded_rows(array, convert):
    return convert(np.concatenate([array, array[..., :1] + 1], axis=-1))[..., :-1]


def every_other_row(array, convert):
    return convert(np.repeat(array, 2, axis=0))[::2]


def every_other_column(array, convert):
    return convert(np.repeat(array, 2, axis=-1))[..., ::2]


def outer_axes_swapped(array, convert):
    return convert(array.swapaxes(0, 1).copy()).swapaxes(0, 1) if array.ndim > 1 else convert(array)


LAYOUTS = [misaligned, padded_rows, every_other_row, every_other_column, outer_axes_swapped]


@every_call
@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_of_any_layout(make, layout, placement):
    subject, device = make(), placement["device"]
    head, inputs = subject.head(**placement), subject.inputs(3)
    expected = subject.run(head, inputs)
    for convert in [np.asarray] + ([] if device == "cpu" else [converter("torch", device)]):
        assert_results(subject.run(head, {name: layout(x, convert) for name, x in inputs.items()}), expected)


@every_call
def test_reversed_broadcast_and_read_only_inputs(make, placement):
    subject = make()
    head = subject.head(**placement)
    for view in np.flip, lambda array: np.broadcast_to(array[:1], array.shape):
        inputs = each(view, subject.inputs(3))
        assert_results(subject.run(head, inputs), subject.run(head, each(np.copy, inputs)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("type", ["f32", "bf16", "q8_0", "q6_k"])
def test_weights_of_any_layout_are_read_or_refused(type, layout, device):
    case = random_case(type, vocab=131)
    convert = np.asarray if device == "cpu" else converter("torch", device)

    def place(weights):
        if isinstance(weights, pydflash.Quantized):
            return pydflash.Quantized(layout(weights.data, convert), weights.type)
        return layout(weights, convert)

    try:
        selector = pydflash.Selector(*map(place, case.weights), device=device)
    except ValueError as error:
        assert "lm_head" in str(error) and (device != "cpu" or (layout is misaligned and type not in FLOATS))
    else:
        case.check(selector, sequences=10)


@every_call
def test_out_is_filled_and_returned(make, placement):
    subject = make()
    head, inputs = subject.head(**placement), subject.inputs(3)
    expected = subject.run(head, inputs)
    for integer in np.int32, np.int64:
        out = (np.empty(expected[0].shape, integer), *map(np.empty_like, expected[1:]))
        assert all(ours is given for ours, given in zip(subject.run(head, inputs, out), out, strict=True))
        assert_results(out, expected)


@every_call
def test_an_out_that_cannot_be_written_is_refused(make, device):
    subject = make()
    head, inputs = subject.head(device=device), subject.inputs(3)
    tokens, *rest = subject.run(head, inputs)
    frozen = tokens.copy()
    frozen.flags.writeable = False
    for bad in (
        tokens[:2],
        tokens.astype(np.float32),
        every_other_column(tokens, np.asarray),
        frozen,
        tokens.tolist(),
    ):
        with pytest.raises((ValueError, TypeError), match="out"):
            subject.run(head, inputs, (bad, *rest))


@every_call
def test_an_empty_batch(make, placement):
    subject = make()
    head = subject.head(**placement)
    expected = [result[:0] for result in subject.run(head, subject.inputs(1))]
    assert_results(subject.run(head, subject.inputs(0)), expected)


def test_tensors_that_need_gradients(torch, device):
    subject, convert = subjects.selector(), converter("torch", device)
    inputs = subject.inputs(2)
    head = subject.build(
        each(lambda array: torch.nn.Parameter(convert(array)), subject.weights), device=device
    )
    chains = head.select_chains(convert(inputs["hidden"]).requires_grad_(), inputs["last_tokens"])
    assert_results([chains], subject.run(subject.head(device=device), inputs))


@pytest.mark.parametrize("framework", ["torch", "cupy"])
@pytest.mark.parametrize("type", ["f16", "q4_k"])
def test_gpu_weights_are_used_in_place(type, framework, gpu):
    case = random_case(type)
    data = converter(framework, gpu)(case.weights[0] if type == "f16" else case.weights[0].data)
    selector = pydflash.Selector(data if type == "f16" else pydflash.Quantized(data, type), *case.weights[1:])
    assert (selector.device, selector.path) == (gpu, "fused")
    case.check(selector)
    data[:] = 0
    selector.park()
    selector.unpark()
    assert selector.score_candidates(case.inputs(1)[0][0], 0).ids.tolist() == [list(range(16))] * 7


@every_head
def test_gpu_arrays_are_refused_by_a_cpu_head(make, gpu):
    subject, convert = make(), converter("torch", gpu)
    with pytest.raises(ValueError, match=r"(?i)cuda|gpu"):
        subject.run(subject.head(device="cpu"), each(convert, subject.inputs(2)))
    with pytest.raises(ValueError, match=r"(?i)cuda|gpu"):
        subject.build(each(convert, subject.weights), device="cpu")


def prepared(make, gpu, batch=3, **options):
    """A subject, its head, inputs and zeroed outputs on the GPU, and the results to expect."""
    subject, convert = make(), converter("torch", gpu)
    head, inputs = subject.head(device=gpu, **options), subject.inputs(batch)
    expected = subject.run(head, inputs)
    return subject, head, each(convert, inputs), tuple(convert(0 * result) for result in expected), expected


@every_call
@pytest.mark.parametrize("path", ["fused", "ggml"])
def test_work_is_ordered_on_the_current_stream(make, path, torch, gpu):
    """The input is written behind a long kernel, so a call on any other stream would read zeros."""
    subject, head, inputs, out, expected = prepared(make, gpu, path=path)
    main = next(iter(inputs.values()))
    values = main.clone()
    for stream in torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream():
        for tensor in main, *out:
            tensor.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            main.copy_(values)
            subject.run(head, inputs, out)
            assert_results(out, expected)


def test_work_is_ordered_on_cupys_stream(gpu):
    cupy, subject = pytest.importorskip("cupy"), subjects.selector()
    head, inputs = subject.head(device=gpu), subject.inputs(3)
    expected = subject.run(head, inputs)
    with cupy.cuda.Stream(non_blocking=True):
        inputs, out = each(cupy.asarray, inputs), cupy.zeros((3, 8), np.int32)
        values, busy = inputs["hidden"].copy(), cupy.zeros(2**28, np.float32)
        inputs["hidden"][:] = 0
        for _ in range(50):
            busy += 1
        inputs["hidden"][:] = values
        assert_results(subject.run(head, inputs, (out,)), expected)


@every_call
def test_with_out_a_call_does_not_wait_and_streams_take_turns(make, torch, gpu):
    subject, head, inputs, out, expected = prepared(make, gpu)
    flipped = each(lambda tensor: tensor.flip(0), inputs)
    flipped_out, streams = tuple(map(torch.zeros_like, out)), [torch.cuda.Stream(), torch.cuda.Stream()]
    subject.run(head, inputs, out)
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]):
        torch.cuda._sleep(2_000_000_000)
        subject.run(head, inputs, out)
        assert not streams[0].query()
    for _ in range(10):
        for stream, arguments in zip(streams, [(inputs, out), (flipped, flipped_out)], strict=True):
            with torch.cuda.stream(stream):
                subject.run(head, *arguments)
    torch.cuda.synchronize()
    assert_results(out, expected)
    assert_results([tensor.flip(0) for tensor in flipped_out], expected)


@pytest.mark.parametrize("batch", [1, 32, 70])
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (subjects.selector, {}),
        (subjects.selector, {"screen": True}),
        (subjects.sampler, {}),
        (subjects.markov, {}),
        (subjects.markov, {"top_k": 16}),
        (subjects.arctic, {"head_type": "q8_0"}),
    ],
)
def test_a_heads_first_call_can_be_captured_in_a_cuda_graph(make, options, batch, torch, gpu):
    subject, _, inputs, out, expected = prepared(make, gpu, batch, **options)
    head, graph = subject.head(device=gpu, **options), torch.cuda.CUDAGraph()
    static = each(torch.zeros_like, inputs)
    with torch.cuda.graph(graph):
        subject.run(head, static, out)
    graph.replay()
    for name, tensor in static.items():
        tensor.copy_(inputs[name])
    graph.replay()
    assert_results(out, expected)
    assert_results(subject.run(head, inputs), expected)


def test_logits_and_masks_can_be_captured_in_a_cuda_graph(torch, gpu):
    _, selector, inputs, (out,), _ = prepared(subjects.selector, gpu)
    logits = torch.sin(torch.arange(3 * 7 * 333.0, device=gpu)).view(3, 7, 333).bfloat16()
    tree = torch.ones(3, 5, 5, dtype=torch.bool, device=gpu), torch.arange(3, device=gpu)
    expected = [
        selector.select_from_logits(logits, **inputs),
        *pydflash.reconstruct_indices_from_tree_mask(*tree),
    ]
    indices, graph = tuple(map(torch.zeros_like, expected[1:])), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        selector.select_from_logits(logits, **inputs, out=out)
        pydflash.reconstruct_indices_from_tree_mask(*tree, indices)
    graph.replay()
    assert_results([out, *indices], map(to_numpy, expected))


@every_call
@pytest.mark.parametrize("bad", [-1, 333, 2**31 - 1])
def test_a_bad_token_on_the_gpu_is_raised_or_with_out_gives_minus_one(make, bad, gpu):
    subject, head, inputs, out, expected = prepared(make, gpu)
    list(inputs.values())[1][1] = bad
    with pytest.raises(ValueError, match=r"last_token|prev"):
        subject.run(head, inputs)
    tokens = to_numpy(subject.run(head, inputs, out)[0])
    assert (tokens[1, 1:] == -1).all() and np.array_equal(tokens[::2], expected[0][::2])


def test_with_out_an_input_that_needs_a_copy_is_refused(gpu):
    subject, head, inputs, out, _ = prepared(subjects.selector, gpu)
    inputs["hidden"] = inputs["hidden"].repeat_interleave(2, dim=-1)[..., ::2]
    with pytest.raises(ValueError, match="hidden"):
        subject.run(head, inputs, out)
