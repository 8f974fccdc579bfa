"""What a server shows of its work: a prompt's progress, in streams and in /slots, and the log."""

import fcntl
import re
import signal
import subprocess
import threading
from contextlib import closing

import pytest

from tests.server.servers import PATIENCE, Client, Steered, _command, process, threaded, wait_until
from tests.support.tokenizer import BOS

TEXT = "secret " * 12
CHAT = [{"role": "user", "content": TEXT}]
SMALL = ["--spec-type", "none", "-c", 64, "-np", 1]


@pytest.fixture(scope="module")
def narrow(files):
    """It reads 16 tokens of a prompt in a step."""
    with threaded(Steered(files["plain"], n_ctx=256, n_batch=16)) as client:
        yield client


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/completion", {"prompt": TEXT}),
        ("/v1/completions", {"prompt": TEXT}),
        ("/v1/chat/completions", {"messages": CHAT}),
        ("/v1/responses", {"input": TEXT}),
    ],
)
def test_a_stream_tells_how_much_of_its_prompt_has_been_read(narrow, path, fields):
    def progress(**more):
        events = narrow.events(path, **fields, max_tokens=2, cache_salt=path, **more)
        return [event["prompt_progress"] for event in events if "prompt_progress" in event]

    first, again, total = (
        progress(return_progress=True),
        progress(return_progress=True),
        narrow.generator.prompts[-1],
    )
    assert {(one["total"], one["cache"]) for one in first} == {(len(total), 0)}
    read = [one["processed"] for one in first]
    assert read[:2] == [16, 32] and read == sorted(read) and read[-1] == len(total)
    assert [(one["cache"], one["processed"]) for one in again] == [(len(total) - 1, len(total))]
    assert progress() == []


def test_slots_count_a_prompt_while_it_is_read(files):
    generator, steps = Steered(files["plain"], n_ctx=256, n_batch=16), threading.Semaphore(0)
    step = generator.step
    generator.step = lambda: step() if steps.acquire(timeout=0.005) else True

    def counts():
        slot = client.call("/slots")[1][0]
        return [slot.get(f"n_prompt_tokens{kind}") for kind in ("", "_cache", "_processed")]

    with threaded(generator) as client:
        steps.release(100)
        client.post("/completion", prompt=[5] * 21, n_predict=0)
        while steps.acquire(blocking=False):
            pass
        with closing(client.send("/completion", {"prompt": [5] * 100})):
            for expected in [100, 0, 0], [100, 20, 16], [100, 20, 32]:
                wait_until(lambda expected=expected: counts() == expected)
                steps.release()


def test_each_request_gets_one_line_without_its_text(files, tmp_path):
    (file := tmp_path / "log").write_text("An earlier run.\n")
    with process("-m", files["plain"], *SMALL, "--context-shift", "--log-file", file) as server:

        def line():
            wait_until(lambda: len(server.log().splitlines()) > len(seen))
            seen.append(server.log().splitlines()[len(seen)])
            return re.sub(r"\d+\.\d+ (s|tokens a second)", r"X \1", seen[-1].removeprefix("127.0.0.1 "))

        seen = server.log().splitlines()
        server.call("/health")
        server.post("/v1/completions?secret", prompt=[5, 6, 7], stop="secret", max_tokens=4, ignore_eos=True)
        assert line() == (
            "POST /v1/completions 200 in X s: length, 4 tokens in 3 rounds, 1.00 tokens a round, "
            "X tokens a second; prompt: 3 tokens in X s"
        )
        server.call("/completion", {"prompt": "a", "grammar": "root ::= secret"})
        assert line() == "POST /completion 400 in X s"
        server.call("/no%0Aroute%1B")
        assert line() == "GET /no%0Aroute%1B 404 in X s"
        with server.stream("/completion", prompt="secret", logit_bias=[[BOS, 100]]) as events:
            next(events)
        assert line().startswith("POST /completion 200 in X s: hung up, ")
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0
        assert server.log().splitlines() == seen and "secret" not in server.log()
    earlier, *lines = file.read_text().splitlines()
    assert earlier == "An earlier run."
    assert [re.fullmatch(r"\d{4}-\d\d-\d\dT\S+ (.*)", line)[1] for line in lines] == seen


def test_a_standard_error_that_nobody_reads_does_not_stop_the_server(files):
    with subprocess.Popen(_command("-m", files["plain"], *SMALL, "-v"), stderr=subprocess.PIPE) as server:
        try:
            log = b""
            while b"listening on" not in (line := server.stderr.readline()):
                assert line, log
                log += line
            assert b"llama_model_loader" in log
            client = Client(int(line.rpartition(b":")[2]))
            client.call("/health")
            assert [server.stderr.readline().split()[1:4] for _ in range(2)] == [
                [b"GET", b"/health", ending] for ending in (b"begins", b"200")
            ]
            room = fcntl.fcntl(server.stderr, fcntl.F_SETPIPE_SZ, 4096)
            for _ in range(room // 100):
                assert client.call("/" + "x" * 100)[0] == 404
        finally:
            server.kill()
