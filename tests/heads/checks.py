"""Weights in every type, and comparisons with float64 that allow a path its rounding and nothing more."""

import math

import gguf
import ml_dtypes
import numpy as np

import pydflash
from pydflash.bench.weights import TYPES, random_rows
from tests.support.reference.layers import ranking, without_nan

FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
COMMON_TYPES = [*FLOATS, "q8_0", "q6_k", "q5_k", "q4_k", "q4_0"]  # on CUDA, each has kernels of its own
OTHER_TYPES = [type for type in TYPES if type not in COMMON_TYPES]
GGML_PATH_TYPES = [*COMMON_TYPES, "q5_0", "q3_k"]


def stored(matrix, type):
    """The matrix as a head takes it, and the float64 values that it then holds.

    Some types cannot be quantised to without an importance matrix. They get random weights of the same scale.
    """
    if type not in GGML_PATH_TYPES:
        rng = np.random.default_rng(matrix.view(np.uint32).flat[0])
        quantized = random_rows(rng, *matrix.shape, type, matrix.std())
        return quantized, quantized.dequantize().astype(np.float64)
    if type in FLOATS:
        rounded = matrix.astype(FLOATS[type])
        return rounded, rounded.astype(np.float64)
    quantized = pydflash.quantize(matrix, type)
    values = gguf.dequantize(quantized.data, gguf.GGMLQuantizationType[type.upper()])
    return quantized, values.astype(np.float64)


def rounding(head, type):
    """The most that `head` may be off in a product with weights of `type`, in the product's own spread.

    Each is about eight standard deviations of the rounding. One wrong column in H gives sqrt(2 / H).
    """
    exact, half, bfloat, eight_bits = 2e-5, 4e-3, 1.6e-2, 6e-2
    on_gpu = head.device != "cpu"
    if on_gpu and head.path == "ggml":  # cuBLAS multiplies float32 as TF32, and may sum float16 in float16
        return {"f32": 2 * half, "f16": 2 * bfloat, "bf16": 2 * bfloat}.get(type, eight_bits)
    return {"f32": exact, "f16": half, "bf16": bfloat}.get(type, half if on_gpu else eight_bits)


def assert_close(actual, expected, slack, what):
    """Like assert_allclose, but it says where the wrong values lie, which tells a bad row from a bad tile."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, f"{what} has shape {actual.shape}, not {expected.shape}"
    with np.errstate(invalid="ignore"):
        wrong = ~((abs(actual - expected) <= slack) | (actual == expected))
    assert not wrong.any(), _report(
        f"{what} is off by more than {np.max(slack):.3g}",
        wrong,
        lambda at: f"{actual[at]:.6g}, expected {expected[at]:.6g}",
    )


def assert_best(ids, scores, slack, what="ids"):
    """`ids` [..., K] are the best of `scores` [..., V], in order, if each score may be off by `slack`."""
    ids, scores = np.asarray(ids), without_nan(scores)
    assert ids.shape[:-1] == scores.shape[:-1], f"{what} has shape {ids.shape} for scores {scores.shape}"
    outside = (ids < 0) | (ids >= scores.shape[-1])
    assert not outside.any(), _report(f"{what} leave the vocabulary", outside, lambda at: ids[at])
    repeated = np.diff(np.sort(ids), axis=-1) == 0
    assert not repeated.any(), _report(f"{what} repeat", repeated.any(axis=-1), lambda at: ids[at])

    best = ranking(scores)[..., : ids.shape[-1]]
    ours, theirs = (np.take_along_axis(scores, chosen, axis=-1) for chosen in (ids, best))
    with np.errstate(invalid="ignore"):
        wrong = (ids != best) & ~((abs(ours - theirs) <= 2 * slack) & (slack > 0))
    assert not wrong.any(), _report(
        f"{what} part from float64 by more than {2 * np.max(slack):.3g}",
        wrong,
        lambda at: f"id {ids[at]} (score {ours[at]:.6g}), expected {best[at]} ({theirs[at]:.6g})",
    )


def assert_drawn_from(picks, probabilities):
    """A chi-square test at p = 0.001, by Wilson and Hilferty's approximation of the limit."""
    expected = len(picks) * probabilities
    assert expected.min() >= 5, "too few draws for a chi-square test"
    counts = np.bincount(picks, minlength=len(expected))
    variance = 2 / (9 * (len(expected) - 1))
    limit = (len(expected) - 1) * (1 - variance + 3.09 * math.sqrt(variance)) ** 3
    chi_square = ((counts - expected) ** 2 / expected).sum()
    assert chi_square < limit, f"drew {counts}, expected {expected.round()}"


def _report(title, wrong, describe):
    places = np.argwhere(np.atleast_1d(wrong))
    lines = [f"{title} at {len(places)} of {wrong.shape}"]
    for axis, indices in enumerate(map(np.unique, places.T)):
        lines.append(f"  axis {axis}: {len(indices)} indices, {indices[:24].tolist()} ... {indices[-1]}")
    lines += [f"  {at.tolist()}: {describe(tuple(at[: wrong.ndim]))}" for at in places[:6]]
    return "\n".join(lines)
