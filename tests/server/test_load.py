"""A large or careless client costs the others little, and a fault is not blamed on the request."""

import json
import os
import shutil
import threading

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
        client.generator.tokenizer.encode_rendered = None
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
            wait_until(lambda: begun and len(client.server.server_state.tasks) == 40)
            client.post("/completion", **SMALL)
            for connection in connections:
                connection.close()
            wait_until(lambda: len(client.server.server_state.tasks) == 0)
        finally:
            go_on.set()
        client.post("/tokenize", content=LONG)
    assert len(begun) <= 2


@pytest.mark.parametrize("error", [TypeError, ValueError, RecursionError, KeyError])
@pytest.mark.parametrize("method", ["encode_rendered", "_native_request"])
def test_a_fault_is_a_500_and_is_logged(files, method, error, caplog):
    def broken(*arguments, **named):
        raise error("a slip of ours")

    with threaded(Steered(files["plain"], n_ctx=256)) as client:
        setattr(
            client.generator.tokenizer if method == "encode_rendered" else client.generator, method, broken
        )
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
