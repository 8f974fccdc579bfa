"""A pytest plugin: a test marked `gpu_alone` runs while no other worker runs a test.

A GPU's free memory is everyone's, and in a container the driver cannot say which process holds the rest.
"""

import fcntl
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def turn(folder, *, alone):
    """A readers-writer lock among processes. One who waits to be alone keeps newcomers at the gate."""
    with open(folder / "gate", "w") as gate, open(folder / "room", "w") as room:
        fcntl.flock(gate, fcntl.LOCK_EX)
        fcntl.flock(room, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        fcntl.flock(gate, fcntl.LOCK_UN)
        yield


def has_gpu():
    from pydflash import devices

    return len(devices()) > 1


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """This hook also spans the setup and teardown of the fixtures that tests share."""
    if not has_gpu():
        return (yield)
    folder = Path(tempfile.gettempdir(), f"pydflash-gpu-lock-{os.getuid()}")
    folder.mkdir(exist_ok=True)
    with turn(folder, alone=item.get_closest_marker("gpu_alone") is not None):
        return (yield)
