"""Tiny models by name, written once, and generators on them."""

from functools import cache, partial

import numpy as np

import pydflash
from tests.generation.plain import DEFAULTS, Plain
from tests.support import drafters, targets
from tests.support.drafters import FULL, SLIDING
from tests.support.hooks import kernels
from tests.support.tokenizer import BOS

N_CTX = 512
MODES = ["off", "chain", "tree", "auto"]
DRAFTER_ALONE = {"lookup_max": 0}  # for comparing drafts, since the lookup's depend on earlier requests
FAVOURITES = slice(97, 107)


def narrowed(model, head):
    """Leaves a few tokens that can win, so that a random drafter is often right."""
    table = model.tensors[head]
    favourites = table[FAVOURITES].copy()
    table *= 0.2
    table[FAVOURITES] = 2 * favourites
    return model


def _narrow(architecture, **options):
    return narrowed(targets.tiny(architecture, **options), "output.weight")


def _mellum(**options):
    return targets.routed_by_token(narrowed(targets.tiny_mellum(**options), "output.weight"))


def _with_own_embeddings():
    model = dflash2(own_head=True, input_embedding_scale=2.5)
    model.tensors["mask_embedding"] = target("llama").head[0]
    return model


dflash, dflash2, dspark = (
    partial(build, heads=2, kv_heads=1, ffn=64)
    for build in (drafters.dflash, drafters.dflash2, drafters.dspark)
)

TARGETS = {
    "llama": targets.tiny,
    "qwen3": partial(targets.tiny, "qwen3"),
    "tied": partial(targets.tiny, "qwen3", tied=True),
    "hybrid": partial(targets.tiny, targets.HYBRID),
    "sliding": partial(targets.tiny, targets.SLIDING, window=12),
    "featureless": partial(targets.tiny, targets.FEATURELESS),
    "narrow llama": partial(_narrow, "llama", seed=2),
    "narrow qwen3": partial(_narrow, "qwen3"),
    "narrow hybrid": partial(_narrow, targets.HYBRID, seed=3),
    "narrow mellum": _mellum,
    "narrow sliding mellum": partial(_mellum, window=12),
    "narrow sliding": partial(_narrow, targets.SLIDING, window=12),
}
DRAFTERS = {
    "dflash": dflash,
    "dflash2": dflash2,
    "dspark": dspark,
    "arctic": lambda: narrowed(drafters.arctic(), "head.0.weight"),
    "window": partial(dflash2, window=16, is_causal=False),
    "mixed layers": partial(dflash2, window=32, layer_types=[SLIDING, FULL]),
    "last layer": partial(dflash2, feature_layers=(1, 3)),
    "yarn": partial(dflash2, rope_scaling=drafters.YARN),
    "scale and cap": partial(dflash2, output_multiplier=0.4, soft_cap=3.0, block_size=16),
    "own embeddings": _with_own_embeddings,
    "dflash reduced": partial(dflash, draft_vocab=100),
    "dflash2 reduced": partial(dflash2, draft_vocab=100),
    "dspark reduced": partial(dspark, draft_vocab=100, output_multiplier=0.7, soft_cap=5.0),
    "dspark gated": partial(dspark, head_type="gated", confidence_with_markov=False),
    "dspark rnn": partial(dspark, head_type="rnn", sample_from_anchor=False),
    "dspark bare": partial(dspark, confidence=False, sample_from_anchor=False),
    "arctic mlp": partial(drafters.arctic, "mlp", tied=False, scale_input=False),
    "arctic rnn": partial(drafters.arctic, "sum_rnn"),
}
KINDS = ["dflash", "dflash2", "dspark", "arctic"]


@cache
def target(name):
    return TARGETS[name]()


@cache
def drafter(name):
    return DRAFTERS[name]()


def random_prompt(length, seed=0):
    """Prompts of one seed are prefixes of each other."""
    return np.random.default_rng(seed).integers(BOS, size=N_CTX * 2)[:length].tolist()


def rounds(generator, prompt, **options):
    """Each round's chunk, with all the tokens before it."""
    tokens, found = list(prompt), []
    for chunk in generator.stream(prompt, **DEFAULTS | options):
        found.append((list(tokens), chunk))
        tokens += chunk.tokens
    return found[1:]


def finish(generator):
    while generator.step():
        pass


class Rig:
    """A model is a name from the tables above, or else whatever `Generator` takes."""

    def __init__(self, folder, device):
        self.folder, self.device = folder, device
        self.exact = device == "cpu"  # float32 throughout, as NumPy's references need
        self.plain = cache(self._plain)

    def target_file(self, name):
        path = self.folder / f"{name}.gguf"
        return path if path.exists() else target(name).save(path)

    def draft_folder(self, name):
        path = self.folder / name
        return path if path.exists() else drafter(name).save(path)

    def load(self, target="llama", draft=False, **options):
        return pydflash.Generator(
            self.target_file(target) if target in TARGETS else target,
            self.draft_folder(draft) if draft in DRAFTERS else draft,
            **{"device": self.device, "n_ctx": N_CTX, "n_threads": 1} | options,
        )

    def _plain(self, target="llama", *, ours=True, slack=0.0, **options):
        """Only ggml's kernels get any slack. On CUDA they multiply float32 as TF32."""
        with kernels(ours):
            generator = self.load(target, **options)
        return Plain(generator, 0 if generator.info.exact else max(slack, 0 if self.device == "cpu" else 0.1))
