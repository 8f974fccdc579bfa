"""Writes a drafter, a target, a LoRA adapter or a projector as a GGUF file."""

from collections.abc import Sequence

from pydflash import formats
from pydflash.terminal.console import note, size
from pydflash.terminal.parser import Parser


def main(argv: Sequence[str]) -> int:
    parser = Parser(prog="pydflash convert", description=__doc__)
    parser.add_argument("source", help="a Hugging Face folder, a hub name, or a drafter's GGUF file")
    parser.add_argument(
        "-o", "--output", "--outfile", required=True, metavar="FILE", help="the file to write"
    )
    parser.add_argument(
        "--type",
        "--outtype",
        type=str.lower,
        choices=formats.TYPES,
        default="q8_0",
        metavar="TYPE",
        help=f"of the matrices: {', '.join(formats.TYPES)} (default: %(default)s)",
    )
    parser.add_argument(
        "--target",
        "--base",
        metavar="MODEL",
        help="give a drafter this model's tokenizer, which llama.cpp needs; or an adapter's base model",
    )
    parser.add_argument("--mmproj", action="store_true", help="write the checkpoint's multimodal projector")
    args = parser.parse_args(argv)

    output = formats.convert(args.source, args.output, type=args.type, target=args.target, mmproj=args.mmproj)
    note(f"wrote {output} ({size(output.stat().st_size)})")
    return 0
