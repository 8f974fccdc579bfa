"""Replies, whole and streamed, pass the vendors' own types."""

import pytest

from tests.server.api_types import anthropic, check, openai, response
from tests.server.servers import Steered, threaded

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Ulm"}}\n</tool_call>'
RAIN = [{"role": "user", "content": "Rain?"}]
FUNCTION = {"name": "weather", "parameters": SCHEMA}

both_ways = pytest.mark.parametrize("stream", [False, True])
whole_and_cut = pytest.mark.parametrize("max_tokens", [0, 12, 45, 200])


@pytest.fixture(scope="module")
def api(files):
    with threaded(Steered(files["json"], n_ctx=1024), aliases=["other"]) as client:
        client.generator.script = f"<think>\nQZ\n</think>\n\nOne moment.\n{CALL}"
        yield client


def answers(api, path, stream, **body):
    return api.events(path, **body) if stream else [api.post(path, **body)]


@both_ways
@whole_and_cut
def test_chat_completions(api, stream, max_tokens):
    kind = openai.types.chat.ChatCompletionChunk if stream else openai.types.chat.ChatCompletion
    fields = {
        "logprobs": True,
        "top_logprobs": 2,
        "n": 2,
        "seed": 1,
        "stream_options": {"include_usage": True},
    }
    fields |= {"messages": RAIN, "tools": [{"type": "function", "function": FUNCTION}]}
    for answer in answers(api, "/v1/chat/completions", stream, max_tokens=max_tokens, **fields):
        check(kind, answer)


@both_ways
def test_completions(api, stream):
    *unfinished, last = answers(api, "/v1/completions", stream, prompt="a", logprobs=2, max_tokens=4)
    check(openai.types.Completion, last)
    for answer in unfinished:
        [choice] = answer["choices"]
        assert choice["finish_reason"] is None  # The package has no type for a stream's unfinished choice.
        check(openai.types.Completion, answer | {"choices": [choice | {"finish_reason": "stop"}]})


@both_ways
@whole_and_cut
def test_messages(api, stream, max_tokens):
    kind = anthropic.types.RawMessageStreamEvent if stream else anthropic.types.Message
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    for answer in answers(
        api, "/v1/messages", stream, messages=RAIN, seed=1, tools=tools, max_tokens=max_tokens
    ):
        check(kind, answer)


@both_ways
@whole_and_cut
def test_responses(api, stream, max_tokens):
    tools = [{"type": "function", **FUNCTION}, {"type": "web_search"}]
    answer = response(
        api, stream, input="a", seed=1, tools=tools, parallel_tool_calls=False, max_output_tokens=max_tokens
    )
    assert (answer["tools"], answer["tool_choice"], answer["parallel_tool_calls"]) == (tools, "auto", False)
    thoughts = [item["content"][0]["text"] for item in answer["output"] if item["type"] == "reasoning"]
    counted = answer["usage"]["output_tokens_details"]["reasoning_tokens"]
    assert counted == len(api.generator.tokenize("".join(thoughts)))
    assert (counted > 0) == (max_tokens > 0)


def test_counts_and_models(api):
    from openai.types.responses import InputTokenCountResponse

    check(InputTokenCountResponse, api.post("/v1/responses/input_tokens", input="a"))
    check(anthropic.types.MessageTokensCount, api.post("/v1/messages/count_tokens", messages=RAIN))
    for model in *api.call("/v1/models")[1]["data"], api.call("/v1/models/other")[1]:
        check(openai.types.Model, model)
        check(anthropic.types.ModelInfo, model)
    with api.anthropic() as claude:
        assert [model.id for model in claude.models.list()] == ["tiny"]


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        ("/v1/messages", {"messages": 1}, {}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Q" * 2000}]}, {}),
        ("/v1/messages", {"messages": RAIN}, {"Origin": "https://page.example"}),
        ("/v1/models/none", None, {}),
    ],
)
def test_errors(api, path, body, headers):
    check(anthropic.types.ErrorResponse, api.call(path, body, headers | {"anthropic-version": "1"})[1])
    status, answer = api.call(path.replace("messages", "chat/completions"), body, headers)
    assert status >= 400
    check(openai.types.ErrorObject, answer["error"])


def test_streams_that_fail(api):
    dead_end = {"logit_bias": [["Z", False]]}
    check(anthropic.types.ErrorResponse, api.events("/v1/messages", messages=RAIN, **dead_end)[-1])
    for event in api.events("/v1/responses", input="a", **dead_end):
        check(openai.types.responses.ResponseStreamEvent, event)
    assert event["type"] == "response.failed"
