"""Measure the server: its memory over many requests, a repeated prompt, and streaming. Linux only.

Other flags, such as -np or -fa, go to both the server and the generator that it is compared with.
"""

import argparse
import http.client
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from pydflash.bench.contest import positive
from pydflash.bench.prompts import PROMPTS
from pydflash.bench.report import table
from pydflash.terminal.flags import add_model_flags, make_generator
from pydflash.terminal.parser import Parser

Json = dict[str, Any]
Rows = Iterator[dict[str, float | str]]

CHAT = "/v1/chat/completions"
READINGS = 5


class Server:
    def __init__(self, pid: int, port: int) -> None:
        self._pid, self._port = pid, port

    @contextmanager
    def _ask(self, path: str, body: Json) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST", path, json.dumps(body))
            with connection.getresponse() as response:
                if response.status != 200:
                    raise RuntimeError(response.read().decode())
                yield response

    def post(self, path: str, **body: Any) -> Json:
        with self._ask(path, body) as response:
            return json.load(response)

    def stream(self, path: str, **body: Any) -> Iterator[Json]:
        with self._ask(path, body | {"stream": True}) as response:
            yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))

    def megabytes(self) -> float:
        pages = int(Path(f"/proc/{self._pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


@contextmanager
def serve(flags: list[str]) -> Iterator[Server]:
    command = [sys.executable, "-m", "pydflash", "serve", "--port", "0", *flags]
    environment = os.environ | {"LLAMA_API_KEY": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if line.startswith("listening on"):
                    threading.Thread(target=sys.stderr.writelines, args=[process.stderr]).start()
                    yield Server(process.pid, int(line.rpartition(":")[2]))
                    return
            raise SystemExit("the server did not start")
        finally:
            process.terminate()


def chat(prompt: str) -> list[Json]:
    return [{"role": "user", "content": prompt}]


def memory(server: Server, args: argparse.Namespace) -> Rows:
    """Whole replies, streamed ones with log-probabilities, and streams that hang up, in turn."""
    for i in range(args.requests):
        body = {"messages": chat(PROMPTS[i // 3 % len(PROMPTS)]), "max_tokens": 8, "seed": i}
        if i % 3 == 0:
            server.post(CHAT, **body)
        else:
            with closing(server.stream(CHAT, **body, logprobs=True, top_logprobs=5)) as events:
                list(islice(events, 2 if i % 3 == 2 else None))
        if (i + 1) * READINGS // args.requests > i * READINGS // args.requests:
            yield {"requests": i + 1, "host MB": server.megabytes()}


def prefix(server: Server, args: argparse.Namespace) -> Rows:
    """The time from sending a long prompt to its first token: with nothing cached, then again.

    Tokens a round compare only while the text is the same, and a quantised target's may part at a near tie.
    """

    def ask(cached: bool) -> dict[str, float]:
        body = {"temperature": 0, "speculation": "chain", "ignore_eos": True, "cache_prompt": cached}
        start = time.perf_counter()
        events = server.stream("/completion", prompt=prompt, n_predict=args.tokens, **body)
        first = next(events)
        waited = time.perf_counter() - start
        *parts, last = first, *events
        texts.append([token for part in parts for token in part["tokens"]])
        timings = last["timings"]
        per_round = (timings["predicted_n"] - 1) / timings["rounds_n"]
        return {
            "cached tokens": timings["cache_n"],
            "first token ms": waited * 1e3,
            "tokens a round": per_round,
            "same tokens": sum(a == b for a, b in zip(texts[0], texts[-1], strict=True)),
        }

    text = server.post("/tokenize", content="\n".join(PROMPTS))["tokens"]
    prompt = (text * (args.prompt_tokens // len(text) + 1))[: args.prompt_tokens]
    texts: list[list[int]] = []
    ask(False)
    runs = [(ask(False), ask(True)) for _ in range(args.repeats)]
    cold, warm = ({key: statistics.median(run[i][key] for run in runs) for key in runs[0][i]} for i in (0, 1))
    for name, row in (("new", cold), ("repeated", warm)):
        yield {"prompt": name, **row, "times sooner": cold["first token ms"] / row["first token ms"]}


def streaming(server: Server, args: argparse.Namespace) -> Rows:
    """Tokens over the wall time of a whole call. The two take turns, and turns at going first."""

    def served(prompt: str, **options: Any) -> int:
        return list(server.stream(CHAT, messages=chat(prompt), **options))[-1]["timings"]["predicted_n"]

    def direct(prompt: str, **options: Any) -> int:
        return len(generator.generate(chat(prompt), **options).tokens)

    def rates(turn: int, mode: str) -> tuple[float, float]:
        options = {"temperature": 0, "max_tokens": args.tokens, "speculation": mode, "cache_prompt": False}
        found = {}
        for contender in (served, direct) if turn % 2 else (direct, served):
            start = time.perf_counter()
            tokens = contender(PROMPTS[turn % len(PROMPTS)], **options)
            found[contender] = tokens / (time.perf_counter() - start)
        return found[direct], found[served]

    with make_generator(args) as generator:
        for mode in args.modes:
            rates(0, mode)
            runs = [rates(turn, mode) for turn in range(args.repeats)]
            yield {
                "speculation": mode,
                "generate tokens/s": statistics.median(alone for alone, _ in runs),
                "server tokens/s": statistics.median(through for _, through in runs),
                "median ratio": statistics.median(through / alone for alone, through in runs),
            }


def main() -> None:
    parts = {"memory": memory, "prefix": prefix, "streaming": streaming}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--parts", nargs="+", choices=parts, default=list(parts), help="default: all")
    add("--requests", type=positive, default=1000, help="for memory (default: %(default)s)")
    add("--prompt-tokens", type=positive, default=2000, help="for prefix (default: %(default)s)")
    add("--modes", nargs="+", default=["auto", "chain", "off"], help="for streaming (default: %(default)s)")
    add("--tokens", type=positive, default=128, help="in a timed reply (default: %(default)s)")
    add("--repeats", type=positive, default=12, help="default: %(default)s")
    add("--json", action="store_true")
    args, flags = parser.parse_known_args()
    models = Parser()
    add_model_flags(models)
    models.parse_args(flags, args)

    results = {}
    with serve(flags) as server:
        for part in args.parts:
            rows = results[part] = list(parts[part](server, args))
            if not args.json:
                cells = [
                    [v if isinstance(v, str) else f"{round(v, 2):g}" for v in row.values()] for row in rows
                ]
                print(table([list(rows[0]), *cells]), "\n", flush=True)
    if args.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
