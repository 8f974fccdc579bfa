import warnings

import pytest

from tests.generation.rig import Rig


@pytest.fixture(scope="session")
def _rigs():
    return {}


@pytest.fixture
def rig(device, _rigs, tmp_path_factory, monkeypatch):
    """The tiny models on one device. Their conversions stay out of the user's cache."""
    if device not in _rigs:
        _rigs[device] = Rig(tmp_path_factory.mktemp("rig"), device)
    monkeypatch.setenv("PYDFLASH_CACHE", str(_rigs[device].folder))
    warnings.filterwarnings("ignore", "the drafter is almost never right")  # true of random ones
    return _rigs[device]
