import pytest

from tests.support import drafters, targets


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The flags that name a tiny target and its drafter."""
    folder = tmp_path_factory.mktemp("pair")
    target, draft = targets.tiny().save(folder / "target.gguf"), drafters.dflash2().save(folder / "draft")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYDFLASH_CACHE", str(folder / "cache"))
        yield ["-m", str(target), "-md", str(draft), "-dev", "cpu", "-t", "1"]
