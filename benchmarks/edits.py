"""Tokens a round when the default target gives a file back with a small change, against their goals.

Rounds are counted and not timed, but the text differs a little by device, and so do the figures.
"""

import argparse

import pydflash
from pydflash.bench import decoding
from pydflash.bench.edits import EDITS

TREE: pydflash.Options = {"speculation": "tree", "tree_budget": 31, "max_tokens": 256, "temperature": 0}
LOOKUP_GOAL = 8  # tokens a round
BOTH_GOAL = 1.5  # times the drafter's tokens a round


def tokens_per_round(args: argparse.Namespace, spec_type: str) -> float:
    options = {"device": args.device, "n_threads": args.threads, "n_ctx": 1024}
    with pydflash.Generator(spec_type=spec_type, **options) as generator:
        answers = decoding.ours(generator, TREE)(decoding.encode(generator, EDITS))
    return sum(len(answer.tokens) - 1 for answer in answers) / sum(answer.rounds for answer in answers)


def against(measured: float, goal: float) -> str:
    return f"{measured:.2f} tokens a round, which {'meets' if measured >= goal else 'misses'} {goal:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-dev", "--device", default="auto")
    parser.add_argument("-t", "--threads", type=int)
    args = parser.parse_args()
    print(f"the lookup: {against(tokens_per_round(args, 'lookup'), LOOKUP_GOAL)}", flush=True)
    drafter = tokens_per_round(args, "draft-dflash")
    print(f"the drafter: {drafter:.2f} tokens a round", flush=True)
    print(f"both: {against(tokens_per_round(args, 'draft-dflash,lookup'), BOTH_GOAL * drafter)}")


if __name__ == "__main__":
    main()
