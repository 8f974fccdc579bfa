"""What hard inputs cost: grammars and schemas under a 2 GB cap, long texts, and idle lanes with full caches.

Times are the process's CPU time, on one thread.
"""

import argparse
import json
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pydflash
from pydflash import formats

MEMORY_CAP = 2 * 10**9


def grammars() -> Iterator[tuple[str, pydflash.Options]]:
    chain = "".join(f"r{i} ::= r{i + 1}\n" for i in range(80_000))
    for name, grammar in {
        "minimum over maximum": 'root ::= "a"{3,1}',
        "hidden left recursion": 'root ::= gap root "-" | "1"\ngap ::= " "*',
        "80,000 rules in a chain": f'root ::= r0\n{chain}r80000 ::= "a"',
        "huge counts": "root ::= " + ".{0,2000000000} " * 20_000,
        "deep brackets": "root ::= " + "(" * 1_000_000,
        "8 MB": 'root ::= "a"' + " " * 8_000_000,
    }.items():
        yield f"grammar, {name}", {"grammar": grammar}

    doubling = [{"anyOf": [{"$ref": f"#/d/{i + 1}"}] * 2} for i in range(40)]
    schemas: dict[str, Any] = {
        "minLength over maxLength": {"type": "string", "minLength": 3, "maxLength": 1},
        "minItems over maxItems": {"type": "array", "minItems": 3, "maxItems": 2},
        "doubling references": {"$ref": "#/d/0", "d": [*doubling, {"type": "null"}]},
        "uniqueItems": {"type": "array", "uniqueItems": True},
        "a pattern of 2**30 states": {"type": "string", "pattern": "^[ab]*a[ab]{30}$"},
        "2**40 alternatives": {
            "allOf": [{"anyOf": [{"minLength": i}, {"maxLength": 99}]} for i in range(40)]
        },
        "many Unicode categories": {
            "anyOf": [{"pattern": f"[{i}" + r"\p{L}" * 800 + "]"} for i in range(50)]
        },
        "many patterns": {"anyOf": [{"pattern": f"^{i}[ab]*a[ab]{{12}}$"} for i in range(1000)]},
        "many bounds": {"anyOf": [{"minimum": i, "multipleOf": 997} for i in range(5000)]},
        "8 MB": {"title": "x" * 8_000_000},
    }
    for name, schema in schemas.items():
        yield f"schema, {name}", {"json_schema": json.dumps(schema)}


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def load(target: Path, **options: Any) -> pydflash.Generator:
    return pydflash.Generator(target, False, device="cpu", n_threads=1, n_ctx=1024, **options)


def refusals(target: Path) -> Iterator[str]:
    uncapped = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, uncapped[1]))
    with load(target) as generator:
        generator.generate("a", max_tokens=1, grammar='root ::= "a"')
        for name, options in grammars():
            start, outcome = time.process_time(), "answered"
            try:
                generator.generate("a", **{**options, "max_tokens": 1})
            except ValueError:
                outcome = "refused"
            yield f"{name}: {outcome} in {time.process_time() - start:.3f} s"
    resource.setrlimit(resource.RLIMIT_AS, uncapped)


def tokenizing(target: Path) -> Iterator[str]:
    with load(target) as generator:
        for part in "a", "7", " ", "\n", ".", "中", "The cat's 12 hats.\n", "<|im_end|>":
            texts = [part * (length // len(part)) for length in (40_000, 400_000)]
            short, long = (
                min(seconds(partial(generator.tokenize, text)) for _ in range(5)) for text in texts
            )
            yield f"{part!r} for 400,000 characters: {long:.3f} s, {long / short:.1f} x a tenth of that"


def idle_lanes(target: Path) -> Iterator[str]:
    with load(target) as alone, load(target, n_parallel=41) as crowded:
        crowded.generate_batch([[lane] * 500 for lane in range(41)], max_tokens=1)

        def request(generator: pydflash.Generator) -> float:
            return seconds(lambda: generator.generate("a b c d", max_tokens=64, ignore_eos=True))

        ratio = statistics.median(request(alone) / request(crowded) for _ in range(15))
        yield f"beside 40 idle lanes of 500 tokens: {ratio:.2f} x the speed alone, on {alone.info.kernels}"


PARTS = {"refusals": refusals, "tokenizing": tokenizing, "lanes": idle_lanes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", help="default: the default target")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    target = formats.resolve_target(args.model)
    for part in args.parts:
        for line in PARTS[part](target):
            print(line, flush=True)


if __name__ == "__main__":
    main()
