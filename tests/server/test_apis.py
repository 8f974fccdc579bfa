"""Anthropic's Messages and OpenAI's Responses, through their official clients."""

import json

import pytest

from tests.server.servers import Steered, threaded

anthropic = pytest.importorskip("anthropic")
openai = pytest.importorskip("openai")

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ANTHROPIC_TOOL = {"name": "weather", "description": "Looks.", "input_schema": SCHEMA}
RESPONSES_TOOL = {"type": "function", "name": "weather", "description": "Looks.", "parameters": SCHEMA}
RAIN = {"role": "user", "content": "Rain?"}


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


TURN = f"<think>\nI should look.\n</think>\n\nOne moment.\n{call('Köln')}\n{call('Bonn')}"
RESULTS = (
    "<|im_end|>\n<|im_start|>tool\ndry<|im_end|>\n<|im_start|>tool\nwet<|im_end|>\n<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def running(files):
    with (
        threaded(Steered(files["json"], n_ctx=1024)) as server,
        server.anthropic() as server.claude,
        server.openai() as server.gpt,
    ):
        yield server


@pytest.fixture
def api(running):
    running.generator.script = None
    return running


def prompt(api):
    return api.generator.requests[-1][0]


def message(api, stream=False, **fields):
    fields = {"model": "any", "max_tokens": 300, "messages": [RAIN]} | fields
    if not stream:
        return api.claude.messages.create(**fields)
    with api.claude.messages.stream(**fields) as events:
        return events.get_final_message()


def response(api, stream=False, **fields):
    fields = {"model": "any", "input": "Rain?"} | fields
    if not stream:
        return api.gpt.responses.create(**fields)
    with api.gpt.responses.stream(**fields) as streamed:
        events = list(streamed)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    final = events[-1].response
    assert [event.item.id for event in events if event.type == "response.output_item.done"] == [
        item.id for item in final.output
    ]
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta")
        == final.output_text
    )
    return final


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_messages(api, stream):
    api.generator.script = TURN
    first = message(api, stream, system="Be brief.", tools=[ANTHROPIC_TOOL])
    thinking, text, *uses = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("I should look.", "One moment.", "tool_use")
    assert [(use.name, use.input) for use in uses] == [
        ("weather", {"city": "Köln"}),
        ("weather", {"city": "Bonn"}),
    ]
    assert json.dumps(SCHEMA) in prompt(api) and "system\nBe brief." in prompt(api)

    api.generator.script = "In Bonn."
    results = [
        {"type": "tool_result", "tool_use_id": uses[0].id, "content": "dry"},
        {"type": "tool_result", "tool_use_id": uses[1].id, "content": [{"type": "text", "text": "wet"}]},
    ]
    history = [RAIN, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = message(api, stream, system="Be brief.", tools=[ANTHROPIC_TOOL], messages=history)
    assert ([block.text for block in second.content], second.stop_reason) == (["In Bonn."], "end_turn")
    assert prompt(api).endswith(TURN + RESULTS)

    counted = api.claude.messages.count_tokens(
        model="any", system="Be brief.", tools=[ANTHROPIC_TOOL], messages=history
    )
    assert second.usage.cache_read_input_tokens > 0
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted.input_tokens
    assert counted.input_tokens == len(api.generator.prompts[-1])


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_responses(api, stream):
    api.generator.script = TURN
    first = response(api, stream, instructions="Be brief.", tools=[RESPONSES_TOOL, {"type": "web_search"}])
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text, first.status) == (
        "I should look.",
        "One moment.",
        "completed",
    )
    assert [(call.name, json.loads(call.arguments)["city"]) for call in calls] == [
        ("weather", "Köln"),
        ("weather", "Bonn"),
    ]
    assert json.dumps(SCHEMA) in prompt(api) and "system\nBe brief." in prompt(api)

    api.generator.script = "In Bonn."
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(calls, ["dry", [{"type": "input_text", "text": "wet"}]], strict=True)
    ]
    fields = {
        "tools": [RESPONSES_TOOL],
        "input": [RAIN, *(item.to_dict() for item in first.output), *results],
    }
    second = response(api, stream, **fields)
    assert (second.output_text, len(second.output)) == ("In Bonn.", 1)
    assert prompt(api).endswith(TURN + RESULTS)
    counted = api.post("/v1/responses/input_tokens", **fields)["input_tokens"]
    assert second.usage.input_tokens == counted == len(api.generator.prompts[-1])


@pytest.mark.parametrize("stream", [False, True])
def test_why_a_reply_ended(api, stream):
    api.generator.script = "QZXJ"
    stopped, cut = message(api, stream, stop_sequences=["ZX"]), message(api, stream, max_tokens=2)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Q",
        "stop_sequence",
        "ZX",
    )
    assert (cut.content[0].text, cut.stop_reason, cut.usage.output_tokens) == ("QZ", "max_tokens", 2)
    cut = response(api, stream, max_output_tokens=2)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == (
        "QZ",
        "incomplete",
        "max_output_tokens",
    )


def test_the_same_request_gives_the_same_text_on_each_route(api):
    chat = api.post("/chat/completions", messages=[RAIN], seed=5, top_k=3, max_tokens=12)["choices"][0][
        "message"
    ]
    assert (
        api.post("/messages", messages=[RAIN], seed=5, top_k=3, max_tokens=12)["content"][-1]["text"]
        == chat["content"]
    )
    answer = api.post("/responses", input=[RAIN], extra_params={"seed": 5, "top_k": 3}, max_output_tokens=12)
    assert answer["output"][-1]["content"][0]["text"] == chat["content"]


def test_forced_calls_and_formats(api):
    tool, city = (
        {"properties": {"city": {"const": "Ulm"}}, "required": ["city"], "additionalProperties": False},
        {"city": "Ulm"},
    )
    thinking, effort = {"type": "disabled"}, {"effort": "none"}
    for choice in {"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}:
        [use] = message(
            api, tools=[ANTHROPIC_TOOL | {"input_schema": tool}], tool_choice=choice, thinking=thinking
        ).content
        assert use.input == city
    named = {"type": "function", "name": "weather"}
    [call] = response(
        api, tools=[RESPONSES_TOOL | {"parameters": tool}], tool_choice=named, reasoning=effort
    ).output
    assert json.loads(call.arguments) == city

    format = {"type": "json_schema", "schema": tool}
    assert (
        json.loads(
            message(api, thinking=thinking, extra_body={"output_config": {"format": format}}).content[0].text
        )
        == city
    )
    assert (
        json.loads(response(api, reasoning=effort, text={"format": format | {"name": "a"}}).output_text)
        == city
    )


def test_a_last_message_of_the_assistants_is_continued(api):
    api.generator.script = " 3"
    assert message(api, messages=[RAIN, {"role": "assistant", "content": "1, 2,"}]).content[0].text == " 3"
    assert prompt(api).endswith("1, 2,")


def test_text_parts_and_a_last_message_give_one_prompt_on_each_route(api):
    def chat(kind):
        parts = [{"type": kind, "text": text} for text in ("12", "30")]
        return [{"role": "user", "content": parts}, {"role": "assistant", "content": "1, 2,"}]

    api.post("/v1/chat/completions", messages=chat("text"), max_tokens=1)
    api.post("/v1/messages", messages=chat("text"), max_tokens=1)
    api.post("/v1/responses", input=chat("input_text"), max_output_tokens=1)
    assert api.generator.prompts[-3] == api.generator.prompts[-2] == api.generator.prompts[-1]
    assert "12\n30" in prompt(api) and prompt(api).endswith("1, 2,")


def test_claude_codes_stamp_does_not_defeat_the_cache(api):
    for stamp in "a5145", "0b2c3":
        message(
            api, system=f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};Be brief.", max_tokens=1
        )
    assert api.generator.prompts[-1] == api.generator.prompts[-2]


def test_errors_have_each_apis_shape(api):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="part 0 of message 0 is an image") as refused:
        message(api, messages=[{"role": "user", "content": [image]}])
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )
    with pytest.raises(openai.BadRequestError, match="input_image"):
        response(api, input=[{"role": "user", "content": [{"type": "input_image"}]}])
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        response(api, previous_response_id="resp_1")

    dead_end = {"grammar": 'root ::= "QZ"', "logit_bias": [["Z", False]], "enable_thinking": False}
    with pytest.raises(anthropic.APIStatusError, match="no token to pick"):
        message(api, True, extra_body=dead_end)
    last = api.events("/v1/responses", input="a", **dead_end)[-1]
    assert last["type"] == "response.failed" and "no token to pick" in last["response"]["error"]["message"]
