"""What `auto` costs beside plain decoding when drafts never help, from a generator's first request on.

The useless drafter is the bundled one read in the wrong block layout, so it costs all that a real one does.
Noise is text that nothing predicts: the target's, at a temperature that makes its best 40 tokens equal.
"""

import argparse
import statistics
import warnings
from pathlib import Path
from typing import Any

import pydflash
from pydflash import formats
from pydflash.bench.prompts import PROMPTS

GREEDY: pydflash.Options = {"temperature": 0}
NOISE: pydflash.Options = {"temperature": 1000, "top_p": 1, "min_p": 0, "seed": 1}

# The generator's options, and the requests'.
CASES: dict[str, tuple[dict[str, Any], pydflash.Options]] = {
    "the bundled drafter": ({"spec_type": "draft-dflash"}, GREEDY),
    "a useless drafter": ({"spec_type": "draft-dflash", "sample_from_anchor": True}, GREEDY),
    "the lookup on noise": ({"spec_type": "lookup"}, NOISE),
    "the drafter and the lookup on noise": ({}, NOISE),
}


def speeds(prompt: str, *runs: tuple[pydflash.Generator, pydflash.Options]) -> list[float]:
    """The generators take turns round by round, so that the machine's load slows them alike."""
    messages = [{"role": "user", "content": prompt}]
    requests = [generator.submit(messages, ignore_eos=True, **options) for generator, options in runs]
    while any([generator.step() for generator, _ in runs]):
        pass
    return [request.result().stats.tokens_per_second for request in requests]


def measure(
    args: argparse.Namespace, target: Path, settings: dict[str, Any], sampling: pydflash.Options
) -> str:
    """Each prompt gets a new generator that knows no costs. Its first two requests run beside "off"."""
    off: pydflash.Options = {**sampling, "max_tokens": args.tokens, "speculation": "off"}
    auto: pydflash.Options = {**off, "speculation": "auto"}
    draft = None if settings.get("spec_type") == "lookup" else formats.resolve_draft(None)
    plains, firsts, seconds = [], [], []
    with pydflash.Generator(target, False, device=args.device, n_threads=args.threads) as plain:
        speeds(PROMPTS[-1], (plain, off))
        for first, second in zip(PROMPTS[: args.prompts], reversed(PROMPTS), strict=False):
            with pydflash.Generator(
                target, draft, device=args.device, n_threads=args.threads, **settings
            ) as generator:
                for prompt, ratios in (first, firsts), (second, seconds):
                    without, drafting = speeds(prompt, (plain, off), (generator, auto))
                    plains.append(without)
                    ratios.append(drafting / without)
        return (
            f"off {statistics.median(plains):.1f} tokens a second on {plain.info.device}; auto "
            f"{statistics.median(firsts):.3f} x that in the first request, "
            f"{statistics.median(seconds):.3f} x in the second"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-dev", "--device", default="auto")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-n", "--tokens", type=int, default=256)
    parser.add_argument("--prompts", type=int, default=5)
    args = parser.parse_args()
    warnings.simplefilter("ignore", pydflash.DraftWarning)
    target = formats.resolve_target(None)
    for name, case in CASES.items():
        print(f"{name}: {measure(args, target, *case)}", flush=True)


if __name__ == "__main__":
    main()
