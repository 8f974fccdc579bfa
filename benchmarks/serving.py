"""Measure the server: its memory, a repeated prompt, streaming, and waits behind a long prompt. Linux only.

Other flags, such as -np or -fa, go to both the server and the generator that it is compared with.
"""

import argparse
import http.client
import json
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from pydflash.bench.prompts import PROMPTS
from pydflash.bench.report import table
from pydflash.terminal.flags import add_model_flags, make_generator
from pydflash.terminal.parser import Parser
from pydflash.terminal.values import positive

Json = dict[str, Any]
Rows = Iterator[dict[str, float | str]]

CHAT = "/v1/chat/completions"
READINGS = 5


class Server:
    def __init__(self, process: subprocess.Popen[str], port: int) -> None:
        self.process, self._port = process, port

    @contextmanager
    def sent(self, path: str, body: Json) -> Iterator[http.client.HTTPConnection]:
        """Does not wait for the answer. Leaving the block hangs up."""
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST", path, json.dumps(body))
            yield connection

    @contextmanager
    def _ask(self, path: str, body: Json) -> Iterator[http.client.HTTPResponse]:
        with self.sent(path, body) as connection, connection.getresponse() as response:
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
        pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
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
                    yield Server(process, int(line.rpartition(":")[2]))
                    return
            raise SystemExit("the server did not start")
        finally:
            process.terminate()


def chat(prompt: str) -> list[Json]:
    return [{"role": "user", "content": prompt}]


def long_prompt(server: Server, length: int) -> list[int]:
    text = server.post("/tokenize", content="\n".join(PROMPTS))["tokens"]
    return (text * (length // len(text) + 1))[:length]


def timed(work: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    start = time.perf_counter()
    work(*arguments, **keywords)
    return time.perf_counter() - start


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

    prompt = long_prompt(server, args.prompt_tokens)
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


def waits(server: Server, args: argparse.Namespace) -> Rows:
    """How long each event takes when it comes during a long prompt, and the longest of several moments.

    The prompt is read in steps so that they need not wait. What that costs a lone prompt is at most the time
    that it spends outside its passes.
    """
    body = {"n_predict": 1, "cache_prompt": False}
    prompt = long_prompt(server, args.prompt_tokens)
    long, short = body | {"prompt": prompt, "id_slot": 0}, body | {"prompt": prompt[:20]}

    def alone() -> tuple[float, float]:
        start = time.perf_counter()
        in_passes = server.post("/completion", **long)["timings"]["prompt_ms"] / 1e3
        return (seconds := time.perf_counter() - start), seconds - in_passes

    def short_request(delay: float) -> float:
        with server.sent("/completion", long):
            time.sleep(delay)
            return timed(server.post, "/completion", **short)

    def hang_up(delay: float) -> float:
        """Until a short request for the same slot has been answered."""
        with server.sent("/completion", long):
            time.sleep(delay)
        return timed(server.post, "/completion", **short, id_slot=0)

    def terminate(delay: float) -> float:
        with serve(args.flags) as own, own.sent("/completion", long):
            time.sleep(delay)
            own.process.terminate()
            return timed(own.process.wait)

    def interrupt(delay: float) -> float:
        text = server.post("/detokenize", tokens=prompt)["content"]
        command = [sys.executable, "-m", "pydflash", *args.flags, "-no-cnv", "-n", "1", "-p", text]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, text=True, **streams) as process:
            if not any(line.startswith("device:") for line in process.stderr):
                raise SystemExit("the command did not load its models")
            time.sleep(delay)
            process.send_signal(signal.SIGINT)
            return timed(process.communicate)

    def row(name: str, seconds: float) -> dict[str, float | str]:
        return {"wait": name, "ms": seconds * 1e3, "% of the prompt's time": 100 * seconds / whole}

    server.post("/completion", **short)
    whole, outside = map(statistics.median, zip(*(alone() for _ in range(args.moments)), strict=True))
    yield row("the prompt alone", whole)
    yield row("of that, outside its passes", outside)
    delays = [whole * (i + 1) / (args.moments + 2) for i in range(args.moments)]
    for name, event in (
        ("a short request", short_request),
        ("a hang-up", hang_up),
        ("SIGTERM to the server", terminate),
        ("Ctrl-C to the command", interrupt),
    ):
        yield row(name, max(map(event, delays)))


def main() -> None:
    parts = {"memory": memory, "prefix": prefix, "streaming": streaming, "waits": waits}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--parts", nargs="+", choices=parts, default=list(parts), help="default: all")
    add("--requests", type=positive, default=1000, help="for memory (default: %(default)s)")
    add("--prompt-tokens", type=positive, default=2000, help="for prefix and waits (default: %(default)s)")
    add("--modes", nargs="+", default=["auto", "chain", "off"], help="for streaming (default: %(default)s)")
    add("--tokens", type=positive, default=128, help="in a timed reply (default: %(default)s)")
    add("--repeats", type=positive, default=12, help="default: %(default)s")
    add("--moments", type=positive, default=3, help="in the prompt, for waits (default: %(default)s)")
    add("--json", action="store_true")
    args, flags = parser.parse_known_args()
    models = Parser()
    add_model_flags(models)
    models.parse_args(flags, args)
    args.flags = flags
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would pass on ignoring it.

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
