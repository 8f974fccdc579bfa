import pytest

from tests.server import models


@pytest.fixture(scope="package")
def target(tmp_path_factory):
    """A tiny model with ChatML."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYDFLASH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield models.target(tmp_path_factory.mktemp("models") / "target.gguf")
