"""Time generation in each mode, greedy unless told otherwise. With -np N, also in batches of N."""

import argparse

from pydflash.bench import decoding
from pydflash.bench.decoding import Summary
from pydflash.bench.edits import EDITS
from pydflash.bench.prompts import PROMPTS
from pydflash.core.text import read_prompts
from pydflash.terminal import flags
from pydflash.terminal.values import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-f", "--file", help="a prompt a line, or JSON Lines (default: a dozen built-in prompts)")
    add("--edits", action="store_true", help="use a dozen built-in prompts that ask for a file back, edited")
    add(
        "--modes",
        nargs="+",
        metavar="MODE",
        help="chain, tree, tree:BUDGET or auto; off always runs (default: all)",
    )
    add("--repeats", type=positive, default=1, metavar="N", help="passes to take the median of (default: 1)")
    flags.add_model_flags(parser)
    flags.add_sampling_flags(parser)
    parser.epilog = "Here the defaults are --temp 0, -n 256 and --seed 0."
    parser.set_defaults(temperature=0.0, max_tokens=256, seed=0)


def run(args: argparse.Namespace) -> Summary:
    texts = read_prompts(args.file) if args.file else EDITS if args.edits else PROMPTS
    options, template, asked = decoding.settings(args)
    with flags.make_generator(args) as generator:
        info, decoders = generator.info, {}
        prompts = decoding.encode(generator, texts, template)
        for mode in ["off", *(asked or decoding.possible_modes(info))]:
            decoders[mode] = decoding.ours(generator, options | decoding.mode_options(mode), label=mode)
        if info.n_parallel > 1:
            for mode in list(decoders):
                label, own = f"{mode}, {info.n_parallel} slots", options | decoding.mode_options(mode)
                decoders[label] = decoding.ours(generator, own, batched=True, label=label)
        rows = decoding.race(decoders, prompts, args.repeats, warm_up=max(2, info.n_parallel))
    return Summary(f"{info.device} ({info.device_description})", len(prompts), options, rows)
