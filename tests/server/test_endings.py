"""Signals, hang-ups and stalled clients. Where time counts, the test moves the clock."""

import itertools
import json
import signal
import socket
import threading
from contextlib import ExitStack, closing
from unittest.mock import Mock

import pytest

from tests.server.servers import PATIENCE, Steered, process, threaded, wait_until
from tests.support.tokenizer import BOS

CHAT = {"messages": [{"role": "user", "content": "a"}]}
BODIES = {
    "/completion": {"prompt": "a"},
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "a"},
}
DOWN = "the server is shutting down"
HALF_A_BODY = b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"
# Its events are more than the sockets' buffers hold.
FLOOD = {"prompt": "a", "n": 8, "n_predict": 100, "n_probs": 100, "ignore_eos": True, "stream": True}


def connect(client, data):
    """A connection that has sent `data`, and takes almost nothing of the answer until it is read."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    connection.settimeout(PATIENCE)
    connection.connect(("127.0.0.1", client.port))
    connection.sendall(data)
    return connection


def unread_stream(client):
    data = json.dumps(FLOOD).encode()
    head = b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data)
    return connect(client, head + data)


@pytest.fixture
def clock(monkeypatch):
    """The one by which stalls are measured. It stands still until `clock.run()`, and then races."""
    from pydflash.server import stalls

    clock = Mock(monotonic=lambda: 0)
    clock.run = lambda: setattr(clock, "monotonic", itertools.count(step=1000).__next__)
    monkeypatch.setattr(stalls, "time", clock)
    return clock


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_an_endless_reply(files, number):
    with process("-m", files["plain"], "--spec-type", "none", "--context-shift", "-c", 64) as server:
        with server.stream("/v1/completions", prompt="a", logit_bias=[[BOS, 100]]) as events:
            server.process.send_signal(number)
            [last] = events
        assert last["error"]["message"] == DOWN
        assert server.process.wait(PATIENCE) == 0
        started, ended = server.log().splitlines()[-2:]
        assert started.startswith("listening on") and " s: error 503" in ended


def test_a_signal_gives_each_route_its_error_while_a_step_is_under_way(files):
    def step():
        stepping.set()
        go_on.wait()

    stepping, go_on = threading.Event(), threading.Event()
    with threaded(Steered(files["plain"], n_ctx=256)) as client, ExitStack() as stack:
        stack.callback(go_on.set)
        client.generator.gate.clear()
        streams = {path: stack.enter_context(client.stream(path, **body)) for path, body in BODIES.items()}
        client.generator.step = step
        stepping.wait()
        wholes = {
            path: stack.enter_context(closing(client.send(path, body))) for path, body in BODIES.items()
        }
        upload = stack.enter_context(connect(client, HALF_A_BODY))
        wait_until(lambda: len(client.server.server_state.tasks) == 11)
        client.server.handle_exit(signal.SIGTERM, None)

        assert upload.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 503"
        for path in BODIES:
            response = wholes[path].getresponse()
            whole, (*_, last) = json.load(response), streams[path]
            assert (response.status, whole["error"]["message"]) == (503, DOWN)
            assert whole.get("type") == ("error" if path == "/v1/messages" else None)
            if path == "/v1/responses":
                assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", DOWN)
            else:
                assert last == whole


def test_replies_may_be_given_time_to_finish(files, plain):
    with threaded(Steered(files["plain"], n_ctx=256), shutdown_timeout=10**6) as client:
        client.generator.gate.clear()
        with client.stream("/completion", prompt="a", n_predict=30, seed=1) as events:
            client.server.handle_exit(signal.SIGTERM, None)
            wait_until(lambda: not client.server.servers[0].is_serving())
            client.generator.gate.set()
            text = "".join(event["content"] for event in events)
    assert text == plain.generate("a", max_tokens=30, seed=1).text


def test_a_second_signal_does_not_wait(files):
    with threaded(Steered(files["plain"], n_ctx=256), shutdown_timeout=10**6) as client:
        client.generator.gate.clear()
        with closing(client.send("/completion", {"prompt": "a"})) as connection:
            wait_until(lambda: client.load() == (1, 0))
            for _ in range(2):
                client.server.handle_exit(signal.SIGINT, None)
            assert connection.getresponse().status == 503


def test_replies_that_nobody_reads_free_their_places(files, clock):
    with threaded(Steered(files["plain"], n_ctx=256), max_queue=7) as client, unread_stream(client):
        wait_until(lambda: client.ended("finished") == 8)
        wait_until(lambda: client.call("/completion", {"prompt": "a", "n_predict": 1, "n": 8})[0] == 200)
        assert client.server.server_state.tasks, "the stream was not stalled"


def test_a_client_that_stops_reading_is_dropped(files, clock):
    with threaded(Steered(files["plain"], n_ctx=256)) as client, unread_stream(client):
        wait_until(lambda: client.ended("finished") == 8)
        clock.run()
        wait_until(lambda: not client.server.server_state.connections)


@pytest.mark.parametrize("data", [b"", b"POST /completion HTTP/1.1\r\nHost: local"])
def test_a_client_that_stops_before_its_body_is_dropped(files, clock, data):
    with threaded(Steered(files["plain"], n_ctx=256)) as client, connect(client, data):
        wait_until(lambda: client.server.server_state.connections)
        clock.run()
        wait_until(lambda: not client.server.server_state.connections)


def test_a_client_that_stops_in_its_body_is_told_and_dropped(files, clock):
    with (
        threaded(Steered(files["plain"], n_ctx=256), timeout=0.01) as client,
        connect(client, HALF_A_BODY) as link,
    ):
        answer = b"".join(iter(lambda: link.recv(999), b""))
    assert answer.startswith(b"HTTP/1.1 408") and b"see --timeout" in answer


def test_a_client_that_waits_for_its_answer_is_kept(files, clock):
    with threaded(Steered(files["plain"], n_ctx=256)) as client:
        client.generator.gate.clear()
        with client.stream("/completion", prompt="a", n_predict=1) as events:
            clock.run()
            wait_until(lambda: clock.monotonic() > 50_000)
            client.generator.gate.set()
            assert list(events)[-1]["stop"]


def test_a_slow_reader_is_kept(clock):
    from pydflash.server.stalls import StalledClients

    sender, reader = socket.socketpair()
    transport = Mock(get_write_buffer_size=lambda: 1, get_extra_info=lambda _: sender)
    connection = Mock(transport=transport, cycle=Mock(response_complete=False))
    clients = StalledClients(60)
    clock.run()
    with sender, reader:
        for _ in range(4):
            sender.send(b"x")
        for _ in range(3):
            reader.recv(1)
            clients.drop([connection])
        assert not transport.abort.called
        clients.drop([connection])
        assert transport.abort.called
