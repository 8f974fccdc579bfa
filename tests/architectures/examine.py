"""Runs one model in every mode, and compares its logits with those of llama.cpp's plain decoding."""

from dataclasses import dataclass

import numpy as np

import pydflash
from tests.support import scripted
from tests.support.hooks import hooks, kernels

VOCABULARY = 128
TOKENS = 24  # After a prompt of 40, they end at twice the models' sliding window.
# At this temperature the seed alone picks the tokens, so rounding cannot part two texts.
SAMPLING = {"temperature": 1e6, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1, "ignore_eos": True}

# How far float32 logits on the CPU may be from llama.cpp's, as a share of their spread. ggml looks GELU up in
# a table of float16, and Gemma 3n's 22 layers magnify that. We are 1.2e-2 from llama.cpp, and 8.8e-5 from a
# llama.cpp that computes GELU exactly.
LIMIT = 3e-3
LIMITS = {"gemma3n": 3e-2}

# llama.cpp's flash attention on CUDA is 0.1 to 0.5 from its own CPU for these. Without it, the two agree.
WITHOUT_FLASH_ATTENTION_ON_A_GPU = {"gemma3n", "gemma4"}


@dataclass
class Outcome:
    verdict: str
    """exact, fallback or refused. The others are failures: wrong, no drafts and aborted."""
    reason: str = ""


class FailureError(Exception):
    """Holds an Outcome's fields."""


class Drafter(scripted.SideBranch):
    """Is right for two tokens, and then leads with a wrong branch. So each draft is accepted only in part."""

    def __init__(self, text, vocab_size):
        super().__init__(text, depths=(3,), decoy_length=2)
        self.vocab_size = vocab_size

    def __call__(self, tokens, budget):
        nodes, parents = super().__call__(tokens, min(budget, 8))
        return [token % self.vocab_size for token in nodes], parents


def verified_rows(generator, prompts, **options):
    """The text and the logits of each row that was verified, and the outputs."""
    found = []
    with hooks(on_logits=lambda text, logits: found.append((tuple(text), logits))):
        outputs = generator.generate_batch(prompts, **SAMPLING | {"max_tokens": TOKENS} | options)
    return found, outputs


def examine(path, device="cpu", prompt_length=40, float32=True):
    try:
        return _examine(path, device, prompt_length, precise=float32 and device == "cpu")
    except FailureError as failure:
        return Outcome(*failure.args)


def _examine(path, device, prompt_length, precise):
    options = {"device": device, "n_ctx_per_slot": prompt_length + 200, "n_threads": 1}
    unfused = device != "cpu" and path.stem in WITHOUT_FLASH_ATTENTION_ON_A_GPU
    try:
        with kernels(False):
            llama = pydflash.Generator(path, False, **options | ({"flash_attn": False} if unfused else {}))
    except pydflash.ModelError as error:
        return Outcome("refused", str(error).replace(str(path), "").strip(": "))
    length = min(prompt_length, llama.info.n_ctx - TOKENS)  # A table of positions has an end.
    prompt = np.random.default_rng(0).integers(3, VOCABULARY, length).tolist()
    rows, [output] = verified_rows(llama, [prompt])
    reference = dict(rows)
    text = prompt + output.tokens

    generator = pydflash.Generator(path, Drafter(text, llama.info.vocab_size), n_parallel=3, **options)
    if generator.info.chain_refusal:
        return Outcome("no drafts", generator.info.chain_refusal)
    plain = {}

    def compare(name, prompts, **options):
        found, outputs = verified_rows(generator, prompts, **options)
        shared = [(key, logits) for key, logits in found if key in reference]
        if len(shared) < TOKENS // 2:
            raise FailureError("wrong", f"{name}: another text")
        # Coarser rounding may turn a router's near tie at a few positions.
        distances = [np.std(logits - reference[key]) / np.std(reference[key]) for key, logits in shared]
        distance, limit = (
            (np.max(distances), LIMITS.get(path.stem, LIMIT)) if precise else (np.median(distances), 0.1)
        )
        if not distance <= limit:
            raise FailureError("wrong", f"{name}: {distance:.1e} from llama.cpp")
        if generator.info.exact and any(
            (plain.setdefault(key, logits) != logits).any() for key, logits in shared
        ):
            raise FailureError("wrong", f"{name}: other bits than in plain decoding")
        return outputs

    compare("plain", [prompt], speculation="off")
    for mode in "chain", "tree":
        [output] = compare(mode, [prompt], speculation=mode)
        if not 0 < output.stats.accepted_tokens < output.stats.drafted_tokens:
            return Outcome("no drafts", f"{mode}: {output.stats.accepted_tokens} tokens were accepted")
    compare("a cached prefix", [text[: length + 8]], speculation="tree")
    compare(
        "three slots",
        [text[: length + ahead] for ahead in (0, 5, 11)],
        speculation="tree",
        cache_prompt=False,
    )
    return Outcome("exact") if generator.info.exact else Outcome("fallback", generator.info.inexact_reason)
