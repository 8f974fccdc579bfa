import io
import os
import sys
from types import SimpleNamespace
from typing import NamedTuple

import pytest

import pydflash
from pydflash.cli import main
from tests.support import drafters, targets
from tests.support.hooks import ticking_clock

SMALL = ["-dev", "none", "-t", "1", "-c", "256"]


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def error(self, status=1):
        """The one line that a failure ends with."""
        assert (self.status, self.out) == (status, "")
        lines = [
            line
            for line in self.err.splitlines()
            if line.split(":")[0] not in ("device", "target", "kernels", "drafter")
        ]
        assert len(lines) == 1
        assert "error: " in lines[0]
        return lines[0]


@pytest.fixture(scope="package", autouse=True)
def _private_and_offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYDFLASH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.delenv("NO_COLOR", raising=False)
        yield


@pytest.fixture(scope="package")
def files(tmp_path_factory, _private_and_offline):
    """Tiny models, in a folder with an awkward name."""
    folder = tmp_path_factory.mktemp("models") / "my модели"
    folder.mkdir()
    bare = targets.tiny()
    del bare.metadata["tokenizer.chat_template"]
    files = {"target": targets.tiny().save(folder / "target.gguf"), "bare": bare.save(folder / "bare.gguf")}
    for kind in ("dflash", "dflash2", "dspark", "arctic"):
        checkpoint = getattr(drafters, kind)().save(folder / kind)
        files[kind] = pydflash.formats.convert(checkpoint, folder / f"{kind}.gguf", type="f32")
    return SimpleNamespace(folder=folder, **files)


@pytest.fixture(scope="package")
def plain(files):
    """The API on the target alone, which says what the command must print."""
    with pydflash.Generator(files.target, False, device="cpu", n_threads=1, n_ctx=256) as generator:
        yield generator


@pytest.fixture
def run(capfd, monkeypatch):
    def run(*words, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capfd.readouterr()
        with ticking_clock():
            status = main(list(map(str, words)))
        return Result(status, *capfd.readouterr())

    return run


@pytest.fixture(scope="package")
def pair(files):
    return ["-m", os.fspath(files.target), "-md", os.fspath(files.dflash2), *SMALL]


@pytest.fixture
def ask(run, pair):
    """Runs the command on the tiny pair, greedily and briefly unless told otherwise."""
    return lambda *words, **stdin: run(*pair, "--temp", 0, "-n", 16, *words, **stdin)


def user(text):
    return {"role": "user", "content": text}


def greedy(generator, prompt, **options):
    return generator.generate(prompt, **{"temperature": 0, "max_tokens": 16} | options)
