"""Tools and reasoning through the official client, with scripted output and with forced calls."""

import json
from typing import Literal

import pytest

from tests.server.models import TAG_IDS
from tests.server.servers import Steered, threaded
from tests.support.tokenizer import EOS

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")


class Place(pydantic.BaseModel):
    north: bool


class Weather(pydantic.BaseModel):
    city: str
    unit: Literal["C", '"F"']
    days: int = pydantic.Field(ge=1, le=9)
    place: Place


WEATHER = {"type": "function", "function": {"name": "weather", "parameters": Weather.model_json_schema()}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
ASK = {"model": "any", "messages": [{"role": "user", "content": "Rain?"}], "seed": 1}
SCRIPTS = {
    "json": "<think>\nI should look.\n</think>\n\nOne moment…\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "75001", "days": 2}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
    "tagged": "I should look.\n</think>\n\nOne moment…\n\n<tool_call>\n<function=weather>\n"
    "<parameter=city>\n75001\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
}


@pytest.fixture(scope="module", params=SCRIPTS)
def qwen(request, files):
    with threaded(Steered(files[request.param], n_ctx=1024)) as server, server.openai() as server.client:
        server.style = request.param
        yield server


@pytest.fixture
def generator(qwen):
    qwen.generator.script = None
    return qwen.generator


def answer(qwen, stream=False, **fields):
    """The choice, which the client puts together if it is streamed."""
    if not stream:
        return qwen.client.chat.completions.create(**ASK | fields).choices[0]
    with qwen.client.chat.completions.stream(**ASK | fields) as events:
        return events.get_final_completion().choices[0]


def calls(choice):
    return [
        (call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []
    ]


def bias(biases):
    """A random model closes a tag only if it is pushed."""
    brief = {TAG_IDS["</think>"]: 12, TAG_IDS["</parameter>"]: 12, ord('"'): 11, EOS: 12}
    return {str(token): value for token, value in (brief | biases).items()}


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_content_and_calls(qwen, generator, stream):
    generator.script = SCRIPTS[qwen.style]
    choice = answer(qwen, stream, tools=[WEATHER, CLOCK])
    assert (choice.message.reasoning_content, choice.message.content) == ("I should look.", "One moment…")
    assert calls(choice) == [("weather", {"city": "75001", "days": 2}), ("clock", {})]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert choice.finish_reason == "tool_calls"
    assert json.dumps(WEATHER["function"]["parameters"]) in generator.requests[-1][0]


def test_calls_and_results_return_in_the_history(qwen, generator):
    generator.script = SCRIPTS[qwen.style]
    message = answer(qwen, tools=[WEATHER, CLOCK]).message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "dry"} for call in message.tool_calls]
    answer(qwen, messages=[*ASK["messages"], message, *results], tools=[WEATHER, CLOCK], max_tokens=1)
    turns = (
        "One moment…[weather city=75001 days=2][clock]<|im_end|>\n" + "<|im_start|>tool\ndry<|im_end|>\n" * 2
    )
    assert turns in generator.requests[-1][0]


def test_tool_choice_none_hides_the_tools(qwen, generator):
    generator.script = SCRIPTS[qwen.style]
    choice = answer(qwen, tools=[WEATHER], tool_choice="none")
    assert "weather" not in generator.requests[-1][0]
    assert (calls(choice), choice.finish_reason) == ([], "stop")


def test_a_call_that_is_cut_short_is_text(qwen, generator):
    generator.script = SCRIPTS[qwen.style]
    choice = answer(qwen, tools=[WEATHER], stop="75001")
    assert "<tool_call>" in choice.message.content
    assert (calls(choice), choice.finish_reason) == ([], "stop")


def test_reasoning_can_stay_in_the_content(qwen, generator):
    generator.script = SCRIPTS[qwen.style]
    assert answer(qwen, extra_body={"reasoning_format": "none"}).message.content == generator.script


@pytest.mark.parametrize(
    "fields", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_reasoning_can_be_turned_off(qwen, generator, fields):
    generator.script = "No."
    assert answer(qwen, extra_body=fields).message.to_dict() == {"role": "assistant", "content": "No."}
    assert generator.requests[-1][0].endswith("</think>\n\n")


def test_the_template_gets_the_reasoning_effort(qwen, generator):
    answer(qwen, reasoning_effort="high", max_tokens=1)
    assert "assistant\nhigh" in generator.requests[-1][0]


@pytest.mark.parametrize("seed", range(3))
def test_a_named_function_is_called_once_by_its_schema(qwen, generator, seed):
    named = {"type": "function", "function": {"name": "weather"}}
    choice = answer(qwen, tools=[CLOCK, WEATHER], tool_choice=named, seed=seed, logit_bias=bias({EOS: -9}))
    [(name, arguments)] = calls(choice)
    assert (name, choice.message.content, choice.finish_reason) == ("weather", None, "tool_calls")
    assert Weather.model_validate(arguments, strict=True).model_dump() == arguments


def test_required_calls_may_be_many(qwen, generator):
    choice = answer(qwen, tools=[CLOCK], tool_choice="required", max_tokens=200, logit_bias=bias({EOS: -50}))
    assert calls(choice)[:2] == [("clock", {})] * 2
    assert choice.finish_reason == "length"


def test_a_strict_tool_is_optional_but_exact(qwen, generator):
    tools, opening = [openai.pydantic_function_tool(Weather)], TAG_IDS["<tool_call>"]
    eager = {
        "logit_bias": bias({TAG_IDS["</parameter>"]: 19, ord('"'): 19, opening: 22}),
        "reasoning_effort": "none",
    }
    reply = qwen.client.chat.completions.parse(**ASK, tools=tools, parallel_tool_calls=False, **eager)
    [call] = reply.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    choice = answer(qwen, tools=tools, logit_bias=bias({opening: -50}))
    assert (calls(choice), choice.finish_reason) == ([], "stop")


@pytest.mark.parametrize("tools", [[], [CLOCK]], ids=len)
def test_json_follows_free_reasoning(qwen, generator, tools):
    pushed = bias({TAG_IDS["<think>"]: 13, TAG_IDS["</think>"]: 12, ord("{"): 11})
    reply = qwen.client.chat.completions.create(
        **ASK,
        tools=tools,
        response_format={
            "type": "json_schema",
            "json_schema": {"name": "a", "schema": Place.model_json_schema()},
        },
        logit_bias=pushed,
        logprobs=True,
        temperature=2,
    )
    choice = reply.choices[0]
    assert "</think>" in [entry.token for entry in choice.logprobs.content]
    assert json.loads(choice.message.content).keys() == {"north"}


def test_a_grammar_follows_free_reasoning(qwen, generator):
    grammar = '# a verdict\nroot ::= a-word{2} [\\]"]\na-word ::= "root " # twice'
    choice = answer(qwen, logit_bias=bias({}), extra_body={"grammar": grammar})
    assert choice.message.content in ("root root ]", 'root root "')


def test_a_tool_that_no_grammar_can_follow_is_named(qwen, generator):
    broken = {"name": "paint", "parameters": {"properties": {"a": {"type": "colour"}}}}
    with pytest.raises(openai.BadRequestError, match="the parameters of paint"):
        answer(qwen, tools=[{"type": "function", "function": broken}], tool_choice="required")
