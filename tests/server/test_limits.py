"""Requests that are too large for the context, or for the server's memory."""

import pytest

from tests.server.servers import Steered, threaded

WORDS = "request (300 tokens) exceeds the available context size (256 tokens)"


@pytest.fixture(scope="module")
def small(files):
    with threaded(Steered(files["plain"], n_ctx=256)) as client:
        yield client


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_gets_llama_servers_error(small, stream):
    error = {
        "message": f"{WORDS}, try increasing it",
        "type": "exceed_context_size_error",
        "param": None,
        "code": "context_length_exceeded",
        "n_prompt_tokens": 300,
        "n_ctx": 256,
    }
    assert small.call("/completion", {"prompt": "Q" * 300, "stream": stream}) == (400, {"error": error})


@pytest.mark.parametrize("length", [300, 100_000], ids=["tokenized", "not tokenized"])
def test_each_chat_route_has_the_words_that_its_agents_know(small, length):
    messages = [{"role": "user", "content": "Q" * length}]
    for path, body in (
        ("/v1/chat/completions", {"messages": messages}),
        ("/v1/responses", {"input": messages}),
    ):
        error = small.call(path, body)[1]["error"]
        assert error["message"].startswith(WORDS.replace("300", str(error["n_prompt_tokens"])))
        assert (error["type"], error["code"]) == ("exceed_context_size_error", "context_length_exceeded")
    status, answer = small.call("/v1/messages", {"messages": messages})
    error = answer["error"]
    assert (status, answer["type"], error["type"]) == (400, "error", "invalid_request_error")
    assert error["message"] == f"prompt is too long: {error['n_prompt_tokens']} tokens > 255 maximum"
    assert error["n_prompt_tokens"] > 255


def test_no_context_past_the_trained_length_is_advised(files):
    with threaded(Steered(files["plain"], n_ctx="auto")) as client:
        n_ctx = client.call("/v1/models")[1]["data"][0]["meta"]["n_ctx_train"]
        message = client.call("/completion", {"prompt": [65] * n_ctx})[1]["error"]["message"]
    assert message.endswith(f"({n_ctx} tokens)")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/completion", {"prompt": "a", "n": 129, "n_probs": 100}),
        ("/v1/completions", {"prompt": ["a"] * 43, "n": 3, "logprobs": 100, "stream": True}),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}], "n": 129, "logprobs": True, "top_logprobs": 100},
        ),
    ],
)
def test_too_many_log_probabilities_are_refused(small, path, fields):
    status, answer = small.call(path, fields | {"max_tokens": 81})
    assert (status, answer["error"]["param"]) == (400, "max_tokens")
    assert answer["error"]["message"].endswith("at most 80")


def test_log_probabilities_end_a_reply_that_names_no_length(small, monkeypatch):
    monkeypatch.setattr("pydflash.server.limits.MAX_LOGPROBS", 100)
    replies = small.post("/completion", prompt="a", n=2, n_probs=4, ignore_eos=True)
    assert [(reply["tokens_predicted"], reply["stop_type"]) for reply in replies] == [(10, "limit")] * 2


def test_a_length_that_the_context_cannot_reach_does_not_count(small):
    reply = small.post("/completion", prompt=[65] * 250, n_predict=10**6, n_probs=100, ignore_eos=True)
    assert len(reply["completion_probabilities"]) == 6
