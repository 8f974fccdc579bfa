"""Servers on loopback ports of their own choice: a process, or a thread around a steerable generator."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

import pydflash

PATIENCE = 120
ENDLESS = {"prompt": "On and on", "ignore_eos": True}


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def openai(self, key="none"):
        openai = pytest.importorskip("openai")
        transport = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE, http_client=transport
        )

    def anthropic(self, key="none"):
        anthropic = pytest.importorskip("anthropic")
        transport = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(
            base_url=self.url, api_key=key, max_retries=0, timeout=PATIENCE, http_client=transport
        )

    def send(self, path, body=None, headers=None, method=None):
        """The connection, before any answer."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def call(self, *request, **options):
        """The status, and the body."""
        with closing(self.send(*request, **options)) as connection:
            response = connection.getresponse()
            data = response.read()
        is_json = data and "json" in response.getheader("content-type")
        return response.status, json.loads(data) if is_json else data.decode()

    def post(self, path, **body):
        status, answer = self.call(path, body)
        assert status == 200, answer
        return answer

    @contextmanager
    def stream(self, path, **body):
        """The events, as they come. Leaving the block hangs up."""
        with (
            closing(self.send(path, body | {"stream": True})) as connection,
            connection.getresponse() as response,
        ):
            assert response.status == 200, response.read()
            assert response.getheader("content-type").startswith("text/event-stream")
            lines = (line.removeprefix(b"data: ").strip() for line in response if line.startswith(b"data: "))
            yield (json.loads(line) for line in lines if line != b"[DONE]")

    def events(self, path, **body):
        with self.stream(path, **body) as events:
            return list(events)

    def metrics(self):
        """By name, without the prefix."""
        lines = [line for line in self.call("/metrics")[1].splitlines() if not line.startswith("#")]
        return {name.partition(":")[2]: float(value) for name, value in map(str.split, lines)}

    def ended(self, outcome):
        return self.metrics()[f'requests_total{{outcome="{outcome}"}}']

    def load(self):
        metrics = self.metrics()
        return metrics["requests_processing"], metrics["requests_deferred"]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)


def _command(*flags):
    small = ["--port", "0", "-dev", "cpu", "-t", "1"]
    return [sys.executable, "-m", "pydflash", "serve", *small, *map(str, flags)]


@contextmanager
def process(*flags, **environment):
    """A client, with the server's `process` and a `log()` of its standard error."""
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(_command(*flags), stderr=log, env=os.environ | environment)
        try:
            read = Path(log.name).read_text
            wait_until(
                lambda: server.poll() is not None or ("listening on" in read() and read().endswith("\n"))
            )
            assert server.poll() is None, read()
            client = Client(int(read().partition("listening on http://127.0.0.1:")[2].split()[0]))
            client.process, client.log = server, read
            yield client
        finally:
            server.kill()
            server.wait()


@contextmanager
def llama_server(folder, log, *flags):
    """A client of llama.cpp's own server, which writes all that it can say to the file `log`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        client = Client(port := probe.getsockname()[1])

    def ready():
        assert server.poll() is None, log.read_text(errors="replace")[-2000:]
        with suppress(ConnectionError):
            return client.call("/health")[0] == 200

    command = [
        folder / "llama-server",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-t",
        1,
        "-np",
        1,
        "-v",
        *flags,
    ]
    with log.open("w") as file, subprocess.Popen(list(map(str, command)), stdout=file, stderr=file) as server:
        try:
            wait_until(ready)
            yield client
        finally:
            server.terminate()


class Steered(pydflash.Generator):
    """Writes `script` if there is one, and keeps each request. While `gate` is clear, nothing moves."""

    def __init__(self, target, draft=False, **options):
        super().__init__(target, draft, device="cpu", n_threads=1, **options)
        self.script, self.requests, self.gate = None, [], threading.Event()
        self.prompts = []
        self.gate.set()

    def _native_request(self, prompt, options):
        self.requests.append((self.detokenize(prompt), options))
        self.prompts.append(prompt)
        if self.script is not None:
            options = options | {"grammar": f"root ::= {json.dumps(self.script, ensure_ascii=False)}"}
        return super()._native_request(prompt, options)

    def step(self):
        return super().step() if self.gate.wait(0.005) else True


@contextmanager
def threaded(generator, **settings):
    """A client, with the `generator` and the `server`."""
    from pydflash.server.runner import Server
    from pydflash.server.settings import Settings

    server = Server(generator, Settings("tiny", **settings))
    with generator, socket.create_server(("127.0.0.1", 0)) as listener:
        client = Client(listener.getsockname()[1])
        client.generator, client.server = generator, server
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()
