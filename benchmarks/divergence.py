"""Measure how far a quantised file's distributions are from the F32 model's, on our kernels and on ggml's.

The figure is the mean KL divergence over the start of the quantised model's answers to the built-in prompts.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import pydflash
from pydflash import formats
from pydflash.bench import decoding
from pydflash.bench.prompts import PROMPTS

sys.path.append(str(Path(__file__).resolve().parents[1]))  # Only the tests' hooks give whole rows of logits.
from tests.support.hooks import hooks, kernels

ROWS = 64  # of each answer, which one pass reads

Texts = list[tuple[list[int], list[int]]]  # prompts and their answers


def write_answers(model: Path, device: str) -> Texts:
    with pydflash.Generator(model, draft=False, device=device, n_ctx_per_slot=512, n_parallel=4) as generator:
        prompts = decoding.encode(generator, PROMPTS)
        answers = generator.generate_batch(prompts, max_tokens=ROWS, ignore_eos=True, seed=0)
    return [(prompt, answer.tokens) for prompt, answer in zip(prompts, answers, strict=True)]


def log_probabilities(model: Path, device: str, texts: Texts, ours: bool) -> NDArray[np.float64]:
    """Each answer is given as a draft, so that the pass that verifies it has a row for each of its tokens."""
    logits: dict[tuple[int, ...], NDArray[np.float64]] = {}
    draft: list[int] = []
    with kernels(ours):
        generator = pydflash.Generator(
            model, lambda tokens, budget: draft, device=device, n_ctx=512, max_tree_budget=ROWS - 1
        )
    with generator, hooks(on_logits=lambda text, row: logits.update({tuple(text): row.astype(np.float64)})):
        for prompt, (first, *draft) in texts:  # noqa: B007  The drafter reads it.
            stream = generator.stream(
                prompt, logit_bias={first: 1e6}, speculation="chain", draft_max=ROWS - 1
            )
            next(stream), next(stream)
            stream.close()
    rows = np.array([logits[*prompt, *answer[: i + 1]] for prompt, answer in texts for i in range(ROWS)])
    return np.asarray(rows - np.logaddexp.reduce(rows, axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a Hugging Face folder or hub name")
    parser.add_argument("--type", default="q4_k", help="default: %(default)s")
    parser.add_argument("-dev", "--device", default="auto")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        full, quantised = (
            formats.convert(args.source, Path(folder, f"{kind}.gguf"), type=kind)
            for kind in ("f32", args.type)
        )
        texts = write_answers(quantised, args.device)
        exact = log_probabilities(full, args.device, texts, ours=False)
        for name, ours in ("pydflash", True), ("stock ggml", False):
            rounded = log_probabilities(quantised, args.device, texts, ours)
            divergences = (np.exp(exact) * (exact - rounded)).sum(axis=1)
            print(f"{name}: {divergences.mean():.5f} nats a token, over {len(divergences)} tokens")


if __name__ == "__main__":
    main()
