"""Print where the calibration settles on the default pair. native/speculation/calibration.cpp starts there.

Each line is one table of log-odds. A bucket that the texts seldom reach stays near its old value, and
neighbouring buckets are noisy, so smooth a table before it replaces the old one.
"""

import argparse
import os
import sys

import pydflash
from pydflash.bench.edits import EDITS
from pydflash.bench.prompts import PROMPTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", dest="target", help="the target (default: the default model)")
    parser.add_argument("-md", dest="draft", help="its drafter (default: the bundled one)")
    parser.add_argument("-n", dest="tokens", type=int, default=256, help="the most tokens in an answer")
    args = parser.parse_args()

    os.environ["PYDFLASH_DUMP"] = "calibration"  # A generator prints it as it closes.
    runs = {
        "kLookupAlone": {"spec_type": "lookup"},
        "kLookupBesideDrafter and kDrafter": {"draft": args.draft},
    }
    for tables, sources in runs.items():
        with pydflash.Generator(args.target, n_ctx=4096, **sources) as generator:
            for prompt in [*PROMPTS, *EDITS]:
                messages = [{"role": "user", "content": prompt}]
                generator.chat(
                    messages, max_tokens=args.tokens, temperature=0, speculation="tree", lookup_max=31
                )
            print(f"This run has trained {tables}:", file=sys.stderr)


if __name__ == "__main__":
    main()
