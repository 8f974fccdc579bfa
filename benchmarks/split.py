"""Time a pair that does not fit the GPU, beside llama.cpp's plain decoding with the same split.

PyTorch takes all but some of the GPU's memory. The pair then loads as it does with no flags, and must read a
long prompt and verify trees. The memory is given back for the race, so that both sides fit.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
import versus

import pydflash
from pydflash.bench import decoding, pairs
from pydflash.bench.prompts import PROMPTS


def compare(args: argparse.Namespace, target: Path, draft: Path) -> int:
    taken = torch.empty(
        max(0, torch.cuda.mem_get_info()[0] - int(args.free * 1e9)), dtype=torch.uint8, device=0
    )
    generator = pydflash.Generator(
        target, draft, n_ctx="auto", n_gpu_layers="auto", n_threads=args.threads, spec_type=args.spec_type
    )
    info = generator.info
    generator.generate([1] * (min(info.n_ctx, 4096) - 64), max_tokens=32, ignore_eos=True, speculation="tree")
    print(
        f"context {info.n_ctx}, n_gpu_layers {info.n_gpu_layers}, {len(info.override_tensor)} overrides, "
        f"{torch.cuda.mem_get_info()[0] >> 20} MiB left free",
        file=sys.stderr,
    )
    del taken
    torch.cuda.empty_cache()

    flags = ["-m", target, "-dev", "cuda", "-c", info.n_ctx, "-ngl", info.n_gpu_layers]
    flags += [word for pattern, _ in info.override_tensor for word in ("--on-cpu", pattern)]
    flags += ["-t", args.threads] if args.threads else []
    options = {"max_tokens": args.n_predict, "temperature": 0.0}
    prompts = decoding.encode(generator, PROMPTS[: args.prompts])
    decoders = {mode: decoding.ours(generator, options | decoding.mode_options(mode)) for mode in args.modes}
    with versus.llama_cpp(args, flags) as peer:
        peer(prompts[:1])  # It must have loaded before anything is timed.
        rows = decoding.race(decoders | {"llama.cpp plain": peer}, prompts, args.repeats)
    summary = decoding.Summary(f"{info.device} ({info.device_description})", len(prompts), options, rows)
    print(json.dumps(summary.as_dict()) if args.json else summary)
    return int(summary.failed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-m", "--model", type=Path, help="default: the random pair of the shape 30b-a3b, which takes 18 GB")
    add("-md", "--model-draft", type=Path)
    add("--free", type=float, default=8, metavar="GB", help="the memory to leave (default: %(default)s)")
    versus.add_arguments(parser)
    parser.set_defaults(modes=["off", "auto"], n_predict=128, prompts=2, repeats=3, spec_type="draft-dflash")
    args = parser.parse_args()
    if not args.peer.is_file():
        parser.error(f"{args.peer} does not exist; build it as benchmarks/peer/CMakeLists.txt says")
    if args.model:
        return compare(args, args.model, args.model_draft)
    with tempfile.TemporaryDirectory() as folder:
        return compare(args, *pairs.write_pair(Path(folder), pairs.SHAPES["30b-a3b"]))


if __name__ == "__main__":
    sys.exit(main())
