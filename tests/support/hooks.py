"""The library's test hooks (native/core/test_hooks.h), and the switch that turns our kernels off."""

import os
from contextlib import contextmanager
from unittest import mock

from pydflash import _native

_active = [{}]


@contextmanager
def hooks(**added):
    """Sets `clock`, `fixed_shapes`, `tiles` or `on_logits` for a while, beside those that are set already."""
    _active.append(_active[-1] | added)
    _native._set_test_hooks(**_active[-1])
    try:
        yield
    finally:
        _active.pop()
        _native._set_test_hooks(**_active[-1])


def kernels(on):
    """Models that load inside this context run on our kernels, or on stock ggml."""
    return mock.patch.dict(os.environ, PYDFLASH_KERNELS="on" if on else "off")
