"""A large or careless client costs the others little, and a fault is not blamed on the request."""

import itertools
import json
import os
import shutil
import socket
import threading
from contextlib import closing
from unittest.mock import Mock

import pytest

from tests.server.servers import Steered, threaded, wait_until

SMALL = {"prompt": "a", "n_predict": 2, "ignore_eos": True}
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
LONG = "word " * 100_000


@pytest.mark.parametrize(
    "long", [{"stop": [f"{i:0200}" for i in range(200)]}, {"grammar": "root ::= [a-z]+\n# " + "x" * 40_000}]
)
def test_a_long_setting_comes_back_once(server, long):
    replies = server.post("/completion", **SMALL, **long, n=32)
    assert replies[0]["generation_settings"].items() >= long.items()
    without = server.post("/completion", **SMALL, n=32)
    assert len(json.dumps(replies)) - len(json.dumps(without)) < 1.2 * len(json.dumps(long))


def test_a_short_setting_comes_back_with_each_choice(server):
    replies = server.post("/completion", **SMALL, stop=["END"], n=2)
    assert [reply["generation_settings"]["stop"] for reply in replies] == [["END"]] * 2


def test_stop_strings_have_a_limit_in_all(server):
    server.post("/completion", **SMALL, stop=["x" * 256] * 256)
    status, answer = server.call("/completion", SMALL | {"stop": ["x" * 256] * 255 + ["x" * 257]})
    assert (status, answer["error"]["param"]) == (400, "stop")


def test_biases_have_a_limit_over_all_replies(server):
    status, answer = server.call(
        "/completion", SMALL | {"n": 128, "logit_bias": [[i, 1] for i in range(8193)]}
    )
    assert status == 400 and "at most 1048576" in answer["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/completion", {"prompt": LONG}),
        ("/completion", {"prompt": [1, *["word " * 20] * 1000]}),
        ("/v1/completions", {"prompt": ["a", LONG]}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": LONG}]}),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "text", "text": LONG}]}]},
        ),
        ("/v1/chat/completions", CHAT | {"tools": [{"type": "function", "function": {"name": LONG}}]}),
    ],
    ids=["text", "parts", "second prompt", "message", "message parts", "tools"],
)
def test_a_prompt_that_cannot_fit_is_not_tokenized(files, path, body):
    with threaded(Steered(files["json"], n_ctx=256)) as client:
        client.generator.encode = client.generator.tokenize = None
        status, answer = client.call(path, body)
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")


def test_a_prompt_of_the_longest_tokens_fits(files):
    with threaded(Steered(files["plain"], n_ctx=256)) as client:
        texts = (client.generator.detokenize([token]) for token in range(client.generator.info.vocab_size))
        assert client.post("/completion", prompt=max(texts, key=len) * 255)["tokens_evaluated"] == 255


def test_large_requests_hold_up_no_small_one_and_abandoned_ones_are_dropped(files):
    def tokenize(text, *options, **named):
        if text == LONG:
            begun.append(text)
            go_on.wait()
        return [1]

    begun, go_on = [], threading.Event()
    with threaded(Steered(files["plain"], n_ctx=256)) as client:
        client.generator.tokenize = tokenize
        try:
            connections = [client.send("/tokenize", {"content": LONG}) for _ in range(40)]
            wait_until(lambda: begun)
            client.post("/completion", **SMALL)
            for connection in connections:
                connection.close()
            wait_until(lambda: len(client.server.server_state.tasks) == 0)
        finally:
            go_on.set()
        client.post("/tokenize", content=LONG)
    assert len(begun) <= 2


def unread_stream(client, body):
    """A connection that has sent a request, and takes almost nothing of the answer."""
    connection, data = socket.socket(), json.dumps(body | {"stream": True}).encode()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    connection.connect(("127.0.0.1", client.port))
    connection.sendall(
        b"POST /completion HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
    )
    return closing(connection)


FLOOD = {
    "prompt": "a",
    "n": 8,
    "n_predict": 100,
    "n_probs": 100,
    "ignore_eos": True,
}  # more than buffers hold


def test_replies_that_nobody_reads_free_their_places(files):
    with threaded(Steered(files["plain"], n_ctx=256), max_queue=7) as client, unread_stream(client, FLOOD):
        wait_until(lambda: client.ended("finished") == 8)
        assert len(client.post("/completion", **SMALL, n=8)) == 8
        assert client.server.server_state.tasks, "the stream was not stalled"


def test_a_client_that_stops_reading_is_dropped(files):
    with threaded(Steered(files["plain"], n_ctx=256), send_timeout=1) as client, unread_stream(client, FLOOD):
        wait_until(lambda: client.ended("finished") + client.ended("cancelled") == 8)
        wait_until(lambda: not client.server.server_state.connections)


def test_a_slow_reader_is_kept(monkeypatch):
    from pydflash.server import stalls

    sender, reader = socket.socketpair()
    transport = Mock(get_write_buffer_size=lambda: 1, get_extra_info=lambda _: sender)
    monkeypatch.setattr(stalls, "time", Mock(monotonic=itertools.count(step=100).__next__))
    readers = stalls.StalledReaders(60)
    with sender, reader:
        for _ in range(4):
            sender.send(b"x")
        for _ in range(3):
            reader.recv(1)
            readers.drop([transport])
        assert not transport.abort.called
        readers.drop([transport])
        assert transport.abort.called


@pytest.mark.parametrize("error", [TypeError, ValueError, RecursionError, KeyError])
@pytest.mark.parametrize("method", ["encode", "submit"])
def test_a_fault_is_a_500_and_is_logged(files, method, error, caplog):
    def broken(*arguments, **named):
        raise error("a slip of ours")

    with threaded(Steered(files["plain"], n_ctx=256)) as client:
        setattr(client.generator, method, broken)
        assert client.call("/v1/chat/completions", CHAT)[0] == 500
    assert "a slip of ours" in caplog.text


def test_a_model_file_that_changes_is_a_500(files, tmp_path, caplog):
    target = shutil.copy(files["plain"], tmp_path / "target.gguf")
    with threaded(Steered(target, n_ctx=256)) as client:
        os.truncate(target, 0)
        assert client.call("/completion", SMALL)[0] == 500
        assert client.call("/health")[0] == 503
    assert "target.gguf has been written to" in caplog.text


@pytest.mark.parametrize("field", ["chat_template_kwargs", "message", "tool", "arguments"])
def test_json_may_nest_200_deep_and_120_for_the_template(files, field):
    def nested(depth):
        return {"a": nested(depth - 1)} if depth else 0

    def body(depth):
        call = {"function": {"name": "f", "arguments": json.dumps(nested(depth))}}
        tool = {"type": "function", "function": {"name": "f", "parameters": nested(depth - 4)}}
        return (
            CHAT
            | {
                "chat_template_kwargs": {"chat_template_kwargs": nested(depth - 1)},
                "message": {"messages": [{"role": "user", "content": "a", "extra": nested(depth - 3)}]},
                "tool": {"tools": [tool]},
                "arguments": {"messages": [{"role": "assistant", "tool_calls": [call]}]},
            }[field]
        )

    with threaded(Steered(files["json"], n_ctx=2048)) as client:
        client.post("/v1/chat/completions", **body(120))
        status, answer = client.call("/v1/chat/completions", body(200))
        if field == "message":  # The template does not get an unknown field.
            assert status == 200
        else:
            assert status == 400 and "more than 128 levels" in answer["error"]["message"]
        status, answer = client.call("/v1/chat/completions", body(201))
    assert status == 400 and "the limit is 200 levels" in answer["error"]["message"]
