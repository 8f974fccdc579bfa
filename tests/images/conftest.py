import warnings
from functools import cache, partial

import pytest

import pydflash
from tests.generation.rig import dflash2
from tests.support import gemma, targets, vision
from tests.support.hooks import kernels

PAIRS = {
    "qwen3vl": (vision.qwen3vl, partial(vision.qwen_projector, deepstack=2)),
    "qwen2vl": (vision.qwen2vl, vision.qwen_projector),
    "hybrid": (lambda: targets.with_mtp_layer(targets.tiny(targets.HYBRID)), vision.qwen_projector),
    "tiled": (vision.smolvlm, vision.tiling_projector),
    # Its image has more rows than the window, and than a CPU's usual pass.
    "gemma3": (gemma.gemma3, partial(vision.gemma_projector, side=12)),
    "gemma4": (partial(gemma.gemma4, per_layer=32), vision.gemma_projector),
}
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": 2}


class Models:
    def __init__(self, folder):
        self.folder, self.files = folder, cache(self._files)

    def _files(self, name):
        target, projector = PAIRS[name]
        return target().save(self.folder / f"{name}.gguf"), projector().save(
            self.folder / f"mmproj-{name}.gguf"
        )

    def drafter(self):
        path = self.folder / "dflash2"
        return path if path.exists() else dflash2().save(path)

    def load(self, name, draft=None, *, ours=True, **options):
        target, projector = self.files(name)
        usual = {"mmproj": projector, "device": "cpu", "n_ctx": 768, "n_threads": 1}
        with kernels(ours):
            return pydflash.Generator(target, draft, **usual | options)


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYDFLASH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(autouse=True)
def _random_drafters():
    warnings.filterwarnings("ignore", "the drafter is almost never right")


@pytest.fixture(scope="package")
def generator(models):
    """Tests that share it must not count on what its caches hold."""
    with models.load("qwen3vl") as generator:
        yield generator
