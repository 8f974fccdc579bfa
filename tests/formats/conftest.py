import pytest

from tests.support import targets


@pytest.fixture(autouse=True)
def _keep_out_of_the_users_cache(private_cache):
    pass


@pytest.fixture
def without_converter(monkeypatch):
    """As if the `convert` extra were not installed."""
    monkeypatch.setattr("pydflash.formats.converter.PACKAGES", ("absent",))


@pytest.fixture(scope="session")
def target_file(tmp_path_factory):
    return targets.tiny().save(tmp_path_factory.mktemp("target") / "target.gguf")
