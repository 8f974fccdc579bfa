import itertools

import numpy as np
import pytest

import pydflash
from tests.support import targets
from tests.support.tokenizer import TOKENS


@pytest.fixture
def load(tmp_path, private_cache):
    """Loads a very small target, whose keywords replace its `tokenizer.ggml.*` settings."""
    numbers = itertools.count()

    def load(**settings):
        model = targets.tiny(layers=1, hidden=64, ffn=32)
        model.metadata |= {f"tokenizer.ggml.{name}": value for name, value in settings.items()}
        for name in "token_embd.weight", "output.weight":
            model.tensors[name] = np.resize(model.tensors[name], (len(settings.get("tokens", TOKENS)), 64))
        path = model.save(tmp_path / f"{next(numbers)}.gguf")
        return pydflash.Generator(path, False, device="cpu", n_ctx=256, n_threads=1, n_parallel=2)

    return load
