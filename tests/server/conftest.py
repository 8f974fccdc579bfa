import pytest

import pydflash
from pydflash import formats
from tests.server import models, servers
from tests.support import drafters

N_CTX = 2304


@pytest.fixture(scope="package", autouse=True)
def cache(tmp_path_factory):
    pytest.importorskip("fastapi")
    pytest.importorskip("uvicorn")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYDFLASH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("LLAMA_API_KEY", raising=False)
        yield


@pytest.fixture(scope="package")
def files(tmp_path_factory, cache):
    """A target for each template, and a drafter."""
    folder = tmp_path_factory.mktemp("models")
    files = {style: models.target(folder / f"{style}.gguf", style) for style in models.TEMPLATES}
    return files | {"draft": formats.resolve_draft(drafters.dflash2().save(folder / "draft"))}


@pytest.fixture(scope="package")
def server(files):
    """A real process with four slots. Whatever the tests send it, it logs no fault."""
    with servers.process("-m", files["plain"], "-md", files["draft"], "-np", 4, "-c", N_CTX) as client:
        yield client
        assert "Traceback" not in client.log()


@pytest.fixture(scope="package")
def client(server):
    with server.openai() as client:
        yield client


@pytest.fixture(scope="package")
def plain(files):
    """What the server's texts must equal."""
    with pydflash.Generator(files["plain"], False, device="cpu", n_threads=1, n_ctx=N_CTX) as generator:
        yield generator
