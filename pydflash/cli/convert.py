"""Writes a drafter, or a Llama or Qwen3 target, as a GGUF file."""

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
        "--target", metavar="MODEL", help="give a drafter this model's tokenizer, which llama.cpp needs"
    )
    args = parser.parse_args(argv)

    output = formats.convert(args.source, args.output, type=args.type, target=args.target)
    note(f"wrote {output} ({size(output.stat().st_size)})")
    return 0
