"""The library's test hooks (native/core/test_hooks.h), and the switch that turns our kernels off."""

import ctypes
import itertools
import os
from contextlib import contextmanager
from unittest import mock

import numpy as np

import pydflash._native  # noqa: F401  It loads the library.

_Clock = ctypes.CFUNCTYPE(ctypes.c_double)
_OnLogits = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_int32), ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_int
)
_OnExpertFetch = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_int, ctypes.c_int)
_OnPromptChunk = ctypes.CFUNCTYPE(None, ctypes.c_int)


class _TestHooks(ctypes.Structure):
    _fields_ = (
        ("clock", _Clock),
        ("fixed_shapes", ctypes.c_bool),
        ("tiles", ctypes.c_int),
        ("on_logits", _OnLogits),
        ("on_prompt_chunk", _OnPromptChunk),
        ("skipped_op", ctypes.c_char_p),
        ("extended_op", ctypes.c_char_p),
        ("lacked_op", ctypes.c_char_p),
        ("simulated_gpu_bytes", ctypes.c_int64),
        ("simulated_gpus", ctypes.c_int),
        ("on_expert_fetch", _OnExpertFetch),
    )


_hooks = _TestHooks.in_dll(ctypes.CDLL("libpydflash.so", os.RTLD_NOLOAD), "pydflash_test_hooks")
_active = [{}]


def _set(
    clock=None,
    fixed_shapes=False,
    tiles=None,
    on_logits=None,
    on_prompt_chunk=None,
    skipped_op=None,
    extended_op=None,
    lacked_op=None,
    simulated_gpu_bytes=0,
    simulated_gpus=0,
    on_expert_fetch=None,
):
    _hooks.clock = clock or _Clock()
    _hooks.fixed_shapes = fixed_shapes
    _hooks.tiles = -1 if tiles is None else tiles
    _hooks.on_logits = on_logits or _OnLogits()
    _hooks.on_prompt_chunk = on_prompt_chunk or _OnPromptChunk()
    _hooks.skipped_op = skipped_op
    _hooks.extended_op = extended_op
    _hooks.lacked_op = lacked_op
    _hooks.simulated_gpu_bytes = simulated_gpu_bytes
    _hooks.simulated_gpus = simulated_gpus
    _hooks.on_expert_fetch = on_expert_fetch or _OnExpertFetch()


@contextmanager
def hooks(*, clock=None, on_logits=None, on_prompt_chunk=None, on_expert_fetch=None, **added):
    """Sets some of the struct's fields for a while, beside those that are set already."""
    errors = []

    def show(text, length, logits, vocab):
        try:
            on_logits(text[:length], np.ctypeslib.as_array(logits, [vocab]).copy())
        except Exception as error:  # ctypes would only print it.
            errors.append(error)

    if clock:
        added["clock"] = _Clock(clock)
    if on_logits:
        added["on_logits"] = _OnLogits(show)
    if on_prompt_chunk:
        added["on_prompt_chunk"] = _OnPromptChunk(on_prompt_chunk)
    if on_expert_fetch:
        added["on_expert_fetch"] = _OnExpertFetch(on_expert_fetch)
    _active.append(_active[-1] | added)
    _set(**_active[-1])
    try:
        yield
    finally:
        _set(**_active[-2])
        _active.pop()
    if errors:
        raise errors[0]


def ticking_clock():
    """Each reading of the clock takes a millisecond, so `auto` makes the same choices on any machine."""
    return hooks(clock=itertools.count(0.0, 1e-3).__next__)


def kernels(on):
    """Models that load inside this context run on our kernels, or on ggml's own kernels."""
    return mock.patch.dict(os.environ, PYDFLASH_KERNELS="on" if on else "off")
