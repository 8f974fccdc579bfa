"""Time generation beside llama.cpp's plain decoding and its own speculation, on the same prompt tokens.

Build the peer first, as peer/CMakeLists.txt says. Each contender is warm, greedy, and has the same libraries.
Both sides' lookups start each pass with no memory of earlier ones.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path

import gguf

import pydflash
from pydflash import formats
from pydflash.bench import decoding
from pydflash.bench.contest import positive
from pydflash.bench.decoding import Answer, Decoder, Prompts, Summary
from pydflash.bench.edits import EDITS
from pydflash.bench.machine import find_device
from pydflash.bench.prompts import PROMPTS
from pydflash.core.text import read_prompts
from pydflash.formats import reader, writer

NGRAM_TYPES = ["ngram-mod", "ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-cache"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--peer", type=Path, default=Path("build/peer/llama-peer"), help="default: %(default)s")
    add(
        "--libraries", type=Path, default=Path(pydflash.__file__).with_name("lib"), help="default: pydflash's"
    )
    add("-dev", "--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("-t", "--threads", type=positive, help="default: each contender's own")
    add("-n", "--n-predict", type=positive, default=256, help="default: %(default)s")
    add("--context", type=positive, metavar="N", help="repeat or cut each prompt to N tokens")
    add("--prompts", type=positive, metavar="N", help="use only the first N prompts")
    add("--modes", nargs="+", default=["off", "chain", "auto"], help="ours: off, chain, tree, tree:N or auto")
    add(
        "--spec-type", help="ours, such as draft-dflash,ngram-mod (default: the drafter alone, or the lookup)"
    )
    add(
        "--ngram",
        nargs="*",
        metavar="TYPE[:MATCH,DRAFT]",
        help="llama.cpp's lookups to run, with their default sizes or those given, as in ngram-mod:3,8 "
        "(default: every type if there is no drafter)",
    )
    add(
        "--draft-max",
        type=positive,
        nargs="+",
        default=[3],
        metavar="N",
        help="the lengths at which llama.cpp drafts with an ordinary model (default: 3)",
    )
    add("--rows", type=positive, metavar="N", help="also time the target's pass of N rows alone")
    add("-bs", "--backend-sampling", action="store_true", help="also run llama.cpp with its -bs")
    add("--draft-screen", action="store_true", help="draft from the screened head")
    add("--repeats", type=positive, default=1, help="passes to take the median of")
    add("--json", action="store_true")


@contextmanager
def llama_cpp(args: argparse.Namespace, flags: list[object]) -> Iterator[Decoder]:
    """A peer process that lasts from pass to pass."""
    command = [str(word) for word in (args.peer.absolute(), args.libraries, *flags)]
    search = os.pathsep.join(filter(None, [str(args.libraries), os.environ.get("LD_LIBRARY_PATH")]))
    environment = os.environ | {"LD_LIBRARY_PATH": search}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=environment
    ) as peer:

        def answer(prompt: list[int]) -> Answer:
            assert peer.stdin and peer.stdout
            peer.stdin.write(" ".join(map(str, [args.n_predict, *prompt, "\n"])).encode())
            if not (line := peer.stdout.readline()):
                raise RuntimeError(f"{args.peer} ended with status {peer.wait()}")
            return Answer(**json.loads(line))

        def decode(prompts: Prompts) -> list[Answer]:
            assert peer.stdin
            peer.stdin.write(b"\n")
            return [answer(prompt) for prompt in prompts]

        yield decode


def our_passes(generator: pydflash.Generator, tokens: int, rows: int) -> Decoder:
    """Counts only the time of the target's passes, as the peer does with --rows."""
    options = decoding.mode_options(f"tree:{rows - 1}") | {"temperature": 0.0, "cache_prompt": False}

    def answer(prompt: list[int]) -> Answer:
        out = generator.generate(prompt, max_tokens=tokens, **options)
        return Answer(out.tokens, out.stats.rounds, out.stats.verify_seconds)

    return lambda prompts: list(map(answer, prompts))


def with_tokenizer(draft: Path, target: Path, folder: str) -> Path:
    """llama.cpp loads a drafter only if it holds its target's tokenizer."""
    model = reader.read_model(draft, "drafter")
    if gguf.Keys.Tokenizer.LIST in model.keys:
        return draft
    reader.add_tokenizer(model, target)
    writer.write_gguf(model, copy := Path(folder) / draft.name, None)
    return copy


def ngram_variants(names: list[str]) -> dict[str, list[object]]:
    variants: dict[str, list[object]] = {}
    for name in names:
        kind, colon, sizes = name.partition(":")
        variants[f"llama.cpp {name}"] = ["--spec-type", kind, *(["--ngram", sizes] if colon else [])]
    return variants


def compare(args: argparse.Namespace, target: Path, draft: Path | None, texts: list[str]) -> int:
    """Prints the comparison, and returns the exit status."""
    if not args.peer.is_file():
        sys.exit(f"{args.peer} does not exist; build it as benchmarks/peer/CMakeLists.txt says")
    device = find_device(args.device)
    options = {"max_tokens": args.n_predict, "temperature": 0.0}
    n_ctx = max(4096, (args.context or 0) + args.n_predict + 64)
    model = draft and formats.describe(draft)
    kind = model and (model.kind if model.role == "drafter" else "simple")
    generator = pydflash.Generator(
        target,
        draft,
        device=device.name,
        n_ctx=n_ctx,
        n_threads=args.threads,
        draft_screen=args.draft_screen,
        ctx_checkpoints=0,  # The peer, unlike llama-server, takes none.
        spec_type=args.spec_type or (f"draft-{kind}" if kind else "lookup"),
    )
    prompts: Prompts = decoding.encode(generator, texts[: args.prompts])
    if args.context:
        prompts = [list(islice(cycle(prompt), args.context)) for prompt in prompts]
    decoders = {mode: decoding.ours(generator, options | decoding.mode_options(mode)) for mode in args.modes}

    with ExitStack() as stack:
        common = [
            "-m",
            target,
            "-c",
            n_ctx,
            "-dev",
            device.name.split(":")[0],
            *(["-t", args.threads] if args.threads else []),
        ]
        variants: dict[str, list[object]] = {"llama.cpp plain": []}
        if kind == "simple":
            for length in args.draft_max:
                flags = ["-md", draft, "--spec-type", "draft-simple", "--draft-max", length]
                variants[f"llama.cpp draft-simple:{length}"] = flags
        elif draft:
            draft = with_tokenizer(draft, target, stack.enter_context(tempfile.TemporaryDirectory()))
            variants["llama.cpp drafting"] = ["-md", draft]
        variants |= ngram_variants(args.ngram if args.ngram is not None else [] if draft else NGRAM_TYPES)
        if args.rows:
            decoders[f"pass of {args.rows} rows"] = our_passes(generator, args.n_predict, args.rows)
            variants[f"llama.cpp pass of {args.rows} rows"] = ["--rows", args.rows]
        if args.backend_sampling:
            variants |= {f"{name} -bs": [*flags, "-bs", 1] for name, flags in variants.items()}
        peers = {
            name: stack.enter_context(llama_cpp(args, common + flags)) for name, flags in variants.items()
        }
        for decode in peers.values():  # None may still be loading while another is timed.
            with suppress(OSError, RuntimeError):  # The race reports it.
                decode(prompts[:1])
        rows = decoding.race(decoders | peers, prompts, args.repeats)

    summary = Summary(f"{device.name} ({device.description})", len(prompts), options, rows)
    print(json.dumps(summary.as_dict()) if args.json else summary)
    return int(summary.failed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", help="default: the default target")
    parser.add_argument("-md", "--model-draft", help="a drafter, or none (default: the bundled one)")
    parser.add_argument("-f", "--file", help="a prompt a line, or JSON Lines (default: the built-in prompts)")
    parser.add_argument("--edits", action="store_true", help="use the built-in prompts that edit a file")
    add_arguments(parser)
    args = parser.parse_args()
    texts = read_prompts(args.file) if args.file else EDITS if args.edits else PROMPTS
    draft = None if args.model_draft == "none" else formats.resolve_draft(args.model_draft)
    return compare(args, formats.resolve_target(args.model), draft, texts)


if __name__ == "__main__":
    sys.exit(main())
