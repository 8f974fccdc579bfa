"""What `auto` costs beside plain decoding when drafts never help, or when verifying them is dear.

The useless drafter is the bundled one read in the wrong block layout, so it costs all that a real one does.
"""

import argparse
import statistics
import warnings

import pydflash
from pydflash.bench.prompts import PROMPTS


def ratio(generator: pydflash.Generator, prompts: int, tokens: int) -> tuple[float, float]:
    """The median speed of "off", and the median of "auto" over "off", from runs that take turns."""

    def speed(prompt: str, mode: str) -> float:
        options: pydflash.Options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        options["speculation"] = "auto" if mode == "auto" else "off"
        return generator.generate([{"role": "user", "content": prompt}], **options).stats.tokens_per_second

    speed(PROMPTS[-1], "off"), speed(PROMPTS[-1], "auto")
    pairs = [(speed(prompt, "off"), speed(prompt, "auto")) for prompt in PROMPTS[:prompts]]
    return statistics.median(off for off, _ in pairs), statistics.median(auto / off for off, auto in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-dev", "--device", default="auto")
    parser.add_argument("-n", "--tokens", type=int, default=256)
    parser.add_argument("--prompts", type=int, default=7)
    args = parser.parse_args()
    warnings.simplefilter("ignore", pydflash.DraftWarning)
    for name, wrong in ("the bundled drafter", None), ("a useless drafter", True):
        with pydflash.Generator(device=args.device, sample_from_anchor=wrong) as generator:
            off, gain = ratio(generator, args.prompts, args.tokens)
            print(f"{generator.info.device}, {name}: off {off:.1f} tokens a second, auto {gain:.3f} x that")


if __name__ == "__main__":
    main()
