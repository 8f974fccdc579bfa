"""Starts `pydflash serve` or llama-server, and times it as a client sees it. Both get the same requests."""

import http.client
import json
import os
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

from .cases import CLIENT_PROMPT, CLIENT_REPLY, OWN_TOKENS, Figures, Measure

Json = dict[str, Any]

LONG_PROMPT = 4000  # tokens; from here on, one run in three is enough
FILLING_REPLY = 72  # tokens
WIDEST_TREES = {"speculation": "tree", "tree_budget": 64}


class Client:
    """Each measure is the method of its name, and gives milliseconds."""

    def __init__(self, port: int, fields: Json, repeats: int, timeout: float, texts: Sequence[str]) -> None:
        self._port, self._fields, self._repeats, self._timeout, self._texts = (
            port,
            fields,
            repeats,
            timeout,
            texts,
        )
        self._random = random.Random(0)
        self._cached: list[int] = []  # the last new prompt
        self.pid = 0  # the server's

    def take(self, measure: Measure) -> Figures:
        if measure.kind == "prefix":
            yield from zip(
                (measure, Measure("read", measure.sizes)), self.prefix(*measure.sizes), strict=True
            )
        elif measure.kind == "fill":
            with self._ask("/props", None) as reply:
                context = json.load(reply)["default_generation_settings"]["n_ctx"]
            yield Measure("context", measure.sizes), context
            yield measure, self.fill(*measure.sizes, context)
        else:
            yield measure, getattr(self, measure.kind)(*measure.sizes)

    def prompt(self, size: int) -> float:
        runs = self._repeats if size < LONG_PROMPT else max(1, self._repeats // 3)
        return min(self._first_token(self._new_prompt(size)) for _ in range(runs))

    def turn(self, cached: int, new: int) -> float:
        if len(self._cached) != cached:
            self._first_token(self._new_prompt(cached))
        times = []
        for _ in range(self._repeats):
            self._cached = self._cached + self.tokens(new)
            times.append(self._first_token(self._cached))
        return statistics.median(times)

    def round(self, size: int) -> float:
        prompt = self._new_prompt(size)
        runs = [self._complete(prompt, 48) for _ in range(self._repeats)]
        if "speculation" in self._fields and not all(run.get("draft_n") for run in runs):
            raise RuntimeError("the server made no drafts")
        return min(t["predicted_ms"] / (t["predicted_n"] - 1 - t.get("draft_n_accepted", 0)) for t in runs)

    def clients(self, count: int) -> float:
        def run(reply: int) -> float:
            return self._at_once([self.tokens(CLIENT_PROMPT) for _ in range(count)], reply)[0]

        run(8)
        return min(run(CLIENT_REPLY) for _ in range(max(1, self._repeats // 3)))

    def prefix(self, count: int, size: int) -> tuple[float, int]:
        shared = self.tokens(size)
        return self.first_tokens([shared + self.tokens(OWN_TOKENS) for _ in range(count)])

    def fill(self, count: int, context: int) -> float:
        """Each client's prompt and reply take an equal share of the context."""
        prompts = [self.tokens(context // count - FILLING_REPLY) for _ in range(count)]
        return self._at_once(prompts, FILLING_REPLY, **WIDEST_TREES)[0]

    def first_tokens(self, prompts: list[list[int]]) -> tuple[float, int]:
        """Sends the prompts at once. Gives the time until all have a token, and the tokens that were read."""
        ms, timings = self._at_once(prompts, 1)
        return ms, sum(timing["prompt_n"] for timing in timings)

    def slot_action(self, action: str, filename: str) -> float:
        start = time.perf_counter()
        self.post(f"/slots/0?action={action}", {"filename": filename})
        return 1e3 * (time.perf_counter() - start)

    def stall(self, size: int) -> float:
        body = {"prompt": self.tokens(32), "n_predict": size + 1000, "ignore_eos": True, "stream": True}
        with ThreadPoolExecutor(1) as pool, self._ask("/completion", body) as stream:
            stream.readline()
            other, times = pool.submit(self._first_token, self.tokens(size)), [time.perf_counter()]
            while stream.readline():
                times.append(time.perf_counter())
                if other.done():
                    break
            other.result()
        return 1e3 * max(after - before for before, after in pairwise(times))

    def chat(self) -> float:
        tokens, start = 0, time.perf_counter()
        for text in self._texts[::3]:
            body = {"messages": [{"role": "user", "content": text}], "max_tokens": 256}
            with self._ask("/v1/chat/completions", body) as reply:
                tokens += json.load(reply)["usage"]["completion_tokens"]
        return 1e3 * (time.perf_counter() - start) / tokens

    def post(self, path: str, body: Json) -> Json:
        with self._ask(path, body) as reply:
            return json.load(reply)

    def is_ready(self) -> bool:
        with suppress(OSError, RuntimeError), self._ask("/health", None):
            return True
        return False

    def warm_up(self) -> None:
        self._complete(self.tokens(600), 8)

    def tokens(self, count: int) -> list[int]:
        return [self._random.randrange(300, 2000) for _ in range(count)]

    def _new_prompt(self, size: int) -> list[int]:
        self._cached = self.tokens(size)
        return self._cached

    def _at_once(self, prompts: list[list[int]], count: int, **fields: object) -> tuple[float, list[Json]]:
        start = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            timings = list(pool.map(partial(self._complete, count=count, **fields), prompts))
        return 1e3 * (time.perf_counter() - start), timings

    def _first_token(self, prompt: list[int]) -> float:
        start = time.perf_counter()
        self._complete(prompt, 1)
        return 1e3 * (time.perf_counter() - start)

    def _complete(self, prompt: list[int], count: int, **fields: object) -> Json:
        body = {"prompt": prompt, "n_predict": count, "ignore_eos": True, **fields}
        with self._ask("/completion", body) as reply:
            timings = json.load(reply)["timings"]
        if timings["predicted_n"] != count:
            raise RuntimeError(f"the server wrote {timings['predicted_n']} tokens of {count}")
        return timings

    @contextmanager
    def _ask(self, path: str, body: Json | None) -> Iterator[http.client.HTTPResponse]:
        options = {} if path.startswith("/slots") else self._fields | {"temperature": 0}
        data = body and json.dumps(options | body)
        with closing(
            http.client.HTTPConnection("127.0.0.1", self._port, timeout=self._timeout)
        ) as connection:
            connection.request("POST" if body else "GET", path, data, {"Content-Type": "application/json"})
            with connection.getresponse() as reply:
                if reply.status != 200:
                    raise RuntimeError(
                        f"{path} answered {reply.status}: {reply.read(300).decode(errors='replace')}"
                    )
                yield reply


@contextmanager
def serve(
    command: list[str], fields: Json, repeats: int, timeout: float, texts: Sequence[str]
) -> Iterator[Client]:
    """A warm server. If it ends by itself, the error has the end of its log."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    client = Client(port, fields, repeats, timeout, texts)
    environment = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_")}
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        client.pid = process.pid
        try:
            deadline = time.monotonic() + timeout
            while not client.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("the server did not start")
                time.sleep(0.05)
            # pread leaves the position alone, which the server's writes share.
            for line in os.pread(log.fileno(), 1 << 16, 0).decode(errors="replace").splitlines():
                if ", not exact, since" in line:
                    print(f"warning: pydflash runs on its fallback; {line}", file=sys.stderr)
            client.warm_up()
            yield client
        except (OSError, RuntimeError, http.client.HTTPException) as error:
            log.seek(0)
            raise RuntimeError(f"{error}\n{log.read()[-800:].decode(errors='replace')}") from error
        finally:
            process.kill()


def gpu_memory() -> float | None:
    """The MiB that all processes use on all GPUs."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(float, subprocess.check_output(query).split()))
