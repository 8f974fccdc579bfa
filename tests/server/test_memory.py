"""A server's memory does not grow with the requests that it has answered."""

import gc
import os
import socket
import struct
import weakref
from contextlib import closing
from pathlib import Path

import pytest

from pydflash.server import app, worker
from tests.server.servers import ENDLESS, Steered, process, threaded, wait_until

DEAD_END = ENDLESS | {"grammar": 'root ::= "abcde"'}


def answered(client, stream):
    assert client.call("/completion", ENDLESS | {"n_predict": 2, "stream": stream})[0] == 200


def refused(client, stream):
    assert client.call("/completion", {"prompt": "a" * 1000, "stream": stream})[0] == 400


def failed(client, stream):
    client.call("/completion", DEAD_END | {"stream": stream})
    assert client.ended("failed") == 1


def hung_up(client, stream):
    client.generator.gate.clear()
    with closing(client.send("/completion", ENDLESS | {"stream": stream})):
        wait_until(lambda: client.load() == (1, 0))
    wait_until(lambda: client.ended("cancelled") == 1)
    client.generator.gate.set()


def is_garbage(reference):
    gc.collect()
    return reference() is None


@pytest.fixture
def tickets(monkeypatch):
    """Weak references to the requests' tickets, which hold their prompts.

    The garbage collector is off. It counts objects and not bytes, so large prompts can wait long for it.
    """

    def ticket(*arguments):
        made = worker.Ticket(*arguments)
        references.append(weakref.ref(made))
        return made

    references = []
    monkeypatch.setattr(app, "Ticket", ticket)
    gc.disable()
    yield references
    gc.enable()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ending", [answered, refused, failed, hung_up])
def test_a_request_is_freed_however_it_ends(files, tickets, ending, stream):
    with threaded(Steered(files["plain"], n_ctx=256)) as client:
        ending(client, stream)
    assert [ticket() for ticket in tickets] == [None]


def test_an_idle_connection_holds_no_request_and_a_reset_frees_it(files, tickets):
    with threaded(Steered(files["plain"], n_ctx=256)) as client:
        with closing(client.send("/completion", ENDLESS | {"n_predict": 2})) as connection:
            assert connection.getresponse().read()
            # The worker's thread may still name its last request, so another one follows.
            answered(client, stream=False)
            wait_until(lambda: tickets[0]() is None)

            connections = client.server.server_state.connections
            wait_until(lambda: len(connections) == 1)
            [idle] = map(weakref.ref, connections)
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        wait_until(lambda: is_garbage(idle))


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs /proc")
def test_memory_is_flat_over_1000_requests(files):
    def ask(i):
        fields = {"max_tokens": 2, "seed": i, "speculation": "chain", "draft_max": 1}
        messages = [{"role": "user", "content": f"{i % 10}"}]
        padding = {"user": "x" * 20_000}  # so that to keep each request would cost 20 MB
        match i % 4:
            case 0:
                server.post("/v1/chat/completions", messages=messages, logprobs=True, **fields, **padding)
            case 1:
                server.events("/v1/chat/completions", messages=messages, **fields, **padding)
            case 2:
                with server.stream(
                    "/completion", **ENDLESS, speculation="off", n_predict=9, **padding
                ) as events:
                    next(events)
            case 3:
                assert server.call("/completion", ENDLESS | {"top_p": 2} | padding)[0] == 400

    def megabytes_after(requests):
        for i in range(requests):
            ask(i)
        pages = int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 1e6

    with process("-m", files["plain"], "-md", files["draft"], "-c", 64) as server:
        warm = megabytes_after(100)
        assert megabytes_after(1000) - warm < 2
