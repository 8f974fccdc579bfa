from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of trained drafters and golden results that may lie next to the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs ../shared")
    return folder


@pytest.fixture
def private_cache(tmp_path_factory, monkeypatch):
    """An empty PYDFLASH_CACHE, which keeps a test's conversions out of the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("PYDFLASH_CACHE", str(folder))
    return folder
