"""Trains a DFlash2 drafter for a model, from chats that the model writes itself."""

import os
from collections.abc import Sequence
from dataclasses import asdict, fields

from pydflash import formats
from pydflash.terminal import values
from pydflash.terminal.console import print_json
from pydflash.terminal.load_flags import add_hub_flags, hub_keywords
from pydflash.terminal.parser import Parser, flag_adder


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    try:
        from pydflash import train
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ImportError(
            "training needs PyTorch: run pip install '.[train]' in pydflash's source folder"
        ) from None

    target = hub_keywords(args).get("target", args.target)
    given = {field.name: getattr(args, field.name) for field in fields(train.Settings)}
    result = train.train(
        target, args.output, **{name: value for name, value in given.items() if value is not None}
    )
    if args.json and os.environ.get("RANK", "0") == "0":
        print_json(asdict(result))
    return 0


def _parser() -> Parser:
    parser = Parser(prog="pydflash train", description=__doc__)
    flag = flag_adder(parser.add_mutually_exclusive_group())
    flag("-m --model", "target", str, "MODEL", "the target: a GGUF file, a Hugging Face folder or a hub name")
    flag("-hf -hfr --hf-repo", "target", values.hub_name, "REPO", "the target on the hub: user/model[:quant]")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the GGUF file to write")
    flag = flag_adder(parser.add_mutually_exclusive_group())
    flag("--minutes", "minutes", float, "X", "for the corpus and the training together (default: 30)")
    flag("--steps", "steps", values.integer, "N", "a number of steps, in place of a time")
    flag = flag_adder(parser)
    flag("--from", "start_from", str, "DRAFTER", "go on from this DFlash or DFlash2 drafter")
    flag("--export", "export", str, "FOLDER", "also write the drafter in the DFlash authors' format")
    parser.add_argument(
        "--type",
        type=str.lower,
        choices=formats.TYPES,
        metavar="TYPE",
        help=f"of the matrices: {', '.join(formats.TYPES)} (default: q8_0)",
    )
    parser.add_argument("--json", action="store_true", help="print the run's figures as one JSON object")
    parser.add_argument("-q", "--quiet", action="store_true", help="print no progress")

    flag = flag_adder(parser.add_argument_group("the corpus"))
    flag("--prompts", "prompts", str, "FILE", "prompts for the target to answer: one a line, or JSON Lines")
    flag("--data", "data", str, "FILE", "chats, as JSON Lines in OpenAI's shape")
    flag("--chats", "chats", values.integer, "N", "how many the target writes from the built-in openers")
    flag("-c --ctx-size", "n_ctx", values.integer, "N", "the most tokens of a chat")
    flag("-s --seed", "seed", values.integer, "N", "of the corpus and the first weights (default: 0)")

    flag = flag_adder(
        parser.add_argument_group("sizes (default: by the target, the free memory and the time)")
    )
    flag("-dev --device", "device", values.devices, "DEV", "auto (default), cpu, CUDA0 or cuda:0")
    flag("-t --threads", "n_threads", values.count_or_auto, "N", "CPU threads")
    flag("--memory", "memory", float, "GIB", "plan for no more of the device's memory")
    flag("-b --batch-size", "batch_size", values.integer, "N", "tokens in a step")
    flag("--learning-rate", "learning_rate", float, "X", "at its peak")
    flag("--layers", "layers", values.integer, "N", "of the drafter")
    flag("--ffn-size", "ffn_size", values.integer, "N", "the width of its MLPs")
    flag("--selector-rank", "selector_rank", values.integer, "N", "the width of its codebooks")
    flag("--block-size", "block_size", values.integer, "N", "the anchor and the drafted tokens (default: 8)")
    add_hub_flags(parser)
    return parser
