import os
import signal
from pathlib import Path

import pytest

from tests.support.gpu_lock import pytest_runtest_protocol  # noqa: F401  It is a hook.

# NumPy's threads spin while they wait, and starve each other when several test processes share the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# A shell's background job ignores Ctrl-C, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    """The folder of trained drafters and golden results in $PYDFLASH_SHARED, or next to the checkout."""
    folder = Path(os.environ.get("PYDFLASH_SHARED") or Path(__file__).resolve().parents[2] / "shared")
    if not folder.is_dir():
        pytest.skip("needs ../shared")
    return folder


@pytest.fixture
def private_cache(tmp_path_factory, monkeypatch):
    """An empty PYDFLASH_CACHE, which keeps a test's conversions out of the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("PYDFLASH_CACHE", str(folder))
    return folder


def devices():
    from pydflash import devices

    return [device.name for device in devices()][:2]


def pytest_generate_tests(metafunc):
    """`device` takes each device that is present, and `placement` each device and path, as keywords."""
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", devices())
    if "placement" in metafunc.fixturenames:
        pairs = [(device, path) for device in devices() for path in ("fused", "ggml")]
        placements = [{"device": device, "path": path} for device, path in pairs]
        metafunc.parametrize("placement", placements, ids=map("-".join, pairs))


@pytest.fixture(scope="session")
def gpu():
    if len(devices()) < 2:
        pytest.skip("needs a GPU")
    return devices()[1]


@pytest.fixture(scope="session")
def stock():
    """The folder of llama.cpp's own programs, built from the pin."""
    if not os.environ.get("PYDFLASH_STOCK"):
        pytest.skip("needs PYDFLASH_STOCK, the folder of llama-server")
    return Path(os.environ["PYDFLASH_STOCK"])
