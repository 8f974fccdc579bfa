"""Compare `pydflash serve` with llama-server on drawn pictures: tokens, answers, time to first token.

Both servers stay up, and take turns at each picture. With no -m, the models are random: some layers of
Qwen3.5-27B's shape and its projector. Flags that are not listed here go to both servers.
"""

import argparse
import base64
import io
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from suite.servers import Client, serve

from pydflash.bench import pairs
from pydflash.terminal.values import positive

TIMEOUT = 900  # seconds for one request
COLOURS = ["red", "blue", "green", "orange", "purple"]
WORDS = ["HELLO", "Exit 42", "OPEN", "3 + 4 = 7", "Paris"]

# The vision tower of Qwen3-VL and Qwen3.5.
WIDTH, FEED_FORWARD, HEADS, PATCH, GRID = 1152, 4304, 16, 16, 48


class Answer(NamedTuple):
    prompt_tokens: int
    first_token_ms: float
    cpu_ms: float
    """The server's CPU time until then, which other programs on the machine hardly change."""
    tokens: list[int]
    margins: list[float]
    """Of each token's log-probability over the next best."""


def picture(number: int, size: tuple[int, int]) -> str:
    """Some shapes or a few words, as a data: URL."""
    image, (width, height) = Image.new("RGB", size, "white"), size
    draw, colour, side = ImageDraw.Draw(image), COLOURS[number % 5], min(width // 4, height) * 0.7
    if number % 2:
        font = ImageFont.load_default(min(width // 6, height // 2))
        draw.text((width / 2, height / 2), WORDS[number // 2 % 5], colour, font, anchor="mm")
    for place in range(0 if number % 2 else 1 + number % 3):
        left, top = width * (0.1 + 0.3 * place), (height - side) / 2
        (draw.rectangle if number % 4 else draw.ellipse)((left, top, left + side, top + side), colour)
    image.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def cpu_ms(client: Client) -> float:
    user, system = Path(f"/proc/{client.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return 1e3 * (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def ask(client: Client, url: str, tokens: int) -> Answer:
    """The second request finds the picture in the prompt cache."""
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What is in this picture?"},
    ]
    body = {"messages": [{"role": "user", "content": parts}]}
    cpu_before, start = cpu_ms(client), time.perf_counter()
    client.post("/v1/chat/completions", body | {"max_tokens": 1})
    times = 1e3 * (time.perf_counter() - start), cpu_ms(client) - cpu_before
    reply = client.post(
        "/v1/chat/completions", body | {"max_tokens": tokens, "logprobs": True, "top_logprobs": 2}
    )
    entries = (reply["choices"][0]["logprobs"] or {}).get("content", [])
    margins = [
        best["logprob"] - second["logprob"] for best, second in (own["top_logprobs"] for own in entries)
    ]
    return Answer(reply["usage"]["prompt_tokens"], *times, [own["id"] for own in entries], margins)


def agreement(ours: Answer, theirs: Answer) -> str:
    for place, (own, other) in enumerate(zip(ours.tokens, theirs.tokens, strict=False)):
        if own != other:
            return f"parts at token {place}, where llama-server's margin is {theirs.margins[place]:.3f}"
    return f"the same {min(len(ours.tokens), len(theirs.tokens))} tokens"


def write_projector(path: Path, hidden: int, layers: int) -> None:
    writer, random = gguf.GGUFWriter(path, "clip"), np.random.default_rng(0)
    pool = random.standard_normal(1 << 20, np.float32)

    def linear(name: str, outputs: int, *inputs: int) -> None:
        weights = (pool / np.prod(inputs) ** 0.5 / 2).astype(np.float16)
        writer.add_tensor(
            f"{name}.weight", np.resize(np.roll(weights, random.integers(1 << 20)), (outputs, *inputs))
        )
        writer.add_tensor(f"{name}.bias", np.zeros(outputs, np.float32))

    def norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
        writer.add_tensor(f"{name}.bias", np.zeros(WIDTH, np.float32))

    sizes = {"embedding_length": WIDTH, "feed_forward_length": FEED_FORWARD, "attention.head_count": HEADS}
    sizes |= {
        "projection_dim": hidden,
        "image_size": GRID * PATCH,
        "patch_size": PATCH,
        "block_count": layers,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_clip_projector_type("qwen3vl_merger")
    writer.add_clip_has_vision_encoder(True)
    writer.add_vision_use_gelu(True)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)

    linear("v.patch_embd", WIDTH, 3, PATCH, PATCH)
    writer.add_tensor("v.patch_embd.weight.1", np.zeros((WIDTH, 3, PATCH, PATCH), np.float16))
    writer.add_tensor("v.position_embd.weight", np.resize(pool, (GRID**2, WIDTH)))
    for block in (f"v.blk.{layer}" for layer in range(layers)):
        norm(f"{block}.ln1")
        linear(f"{block}.attn_qkv", 3 * WIDTH, WIDTH)
        linear(f"{block}.attn_out", WIDTH, WIDTH)
        norm(f"{block}.ln2")
        linear(f"{block}.ffn_up", FEED_FORWARD, WIDTH)
        linear(f"{block}.ffn_down", WIDTH, FEED_FORWARD)
    norm("v.post_ln")
    linear("mm.0", 4 * WIDTH, 4 * WIDTH)
    linear("mm.2", hidden, 4 * WIDTH)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_models(folder: Path, args: argparse.Namespace) -> tuple[Path, Path]:
    shape = replace(pairs.SHAPES["27b"], num_hidden_layers=args.layers, vocab_size=32768)
    pairs.write_target(folder / "target.gguf", shape)
    write_projector(folder / "mmproj.gguf", shape.hidden_size, args.vision_layers)
    return folder / "target.gguf", folder / "mmproj.gguf"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add: Any = parser.add_argument
    add("--stock", type=Path, required=True, metavar="FOLDER", help="holds a stock build of llama-server")
    add("-m", "--model", type=Path, help="a GGUF file")
    add("--mmproj", type=Path, help="its projector")
    add("--layers", type=positive, default=16, help="of the random target (default: %(default)s)")
    add("--vision-layers", type=positive, default=27, help="of the random projector (default: %(default)s)")
    add("--size", type=positive, nargs=2, default=(1024, 768), metavar=("WIDTH", "HEIGHT"))
    add("--pictures", type=positive, default=10, metavar="N")
    add("--tokens", type=positive, default=32, metavar="N", help="of each answer")
    args, flags = parser.parse_known_args()
    if bool(args.model) != bool(args.mmproj):
        parser.error("-m and --mmproj go together")

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        target, projector = (args.model, args.mmproj) if args.model else random_models(folder, args)
        flags = ["-m", str(target), "--mmproj", str(projector), "-c", "8192", "-np", "1", *flags]
        clients = [
            stack.enter_context(serve([*command, *flags], {}, 1, TIMEOUT, ()))
            for command in ([sys.executable, "-m", "pydflash", "serve"], [str(args.stock / "llama-server")])
        ]
        print("picture  prompt tokens  first token, ms     CPU time, ms  answer (pydflash / llama-server)")
        ratios = []
        for number in range(args.pictures):
            url, order = picture(number, tuple(args.size)), -1 if number % 2 else 1
            ours, theirs = [ask(client, url, args.tokens) for client in clients[::order]][::order]
            ratios.append(ours.first_token_ms / theirs.first_token_ms)
            tokens = f"{ours.prompt_tokens} / {theirs.prompt_tokens}"
            times = f"{ours.first_token_ms:.0f} / {theirs.first_token_ms:.0f}"
            cpu = f"{ours.cpu_ms:.0f} / {theirs.cpu_ms:.0f}"
            print(f"{number:7}  {tokens:>13}  {times:>15}  {cpu:>15}  {agreement(ours, theirs)}", flush=True)
    print(f"pydflash's first token takes {statistics.median(ratios):.2f} of llama-server's time (median)")


if __name__ == "__main__":
    main()
