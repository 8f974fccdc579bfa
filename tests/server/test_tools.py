"""Tools and reasoning through the official client, with scripted output and with forced calls."""

import json
import re
from typing import Literal

import pytest

from tests.server.models import TAG_IDS, VALUE_END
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
    '<tool_call>\n{"name": "weather", "arguments": {"city": "75001", "days": 2, '
    '"unit": "C", "place": {"north": true}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
    "tagged": "I should look.\n</think>\n\nOne moment…\n\n<tool_call>\n<function=weather>\n"
    "<parameter=city>\n75001\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    '<parameter=unit>\nC\n</parameter>\n<parameter=place>\n{"north": true}\n</parameter>\n'
    "</function>\n</tool_call>\n"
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
    brief = {TAG_IDS["</think>"]: 12, TAG_IDS[VALUE_END]: 12, ord('"'): 11, EOS: 12}
    return {str(token): value for token, value in (brief | biases).items()}


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_content_and_calls(qwen, generator, stream):
    generator.script = SCRIPTS[qwen.style]
    choice = answer(qwen, stream, tools=[WEATHER, CLOCK])
    assert (choice.message.reasoning_content, choice.message.content) == ("I should look.", "One moment…")
    arguments = {"city": "75001", "days": 2, "unit": "C", "place": {"north": True}}
    assert calls(choice) == [("weather", arguments), ("clock", {})]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert choice.finish_reason == "tool_calls"
    assert json.dumps(WEATHER["function"]["parameters"]) in generator.requests[-1][0]


def test_calls_and_results_return_in_the_history(qwen, generator):
    generator.script = SCRIPTS[qwen.style]
    message = answer(qwen, tools=[WEATHER, CLOCK]).message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "dry"} for call in message.tool_calls]
    answer(qwen, messages=[*ASK["messages"], message, *results], tools=[WEATHER, CLOCK], max_tokens=1)
    written = generator.script.partition("<tool_call>")[2]
    turns = f"{written}<|im_end|>\n" + "<|im_start|>tool\ndry<|im_end|>\n" * 2
    assert turns in generator.requests[-1][0]


def test_tool_choice_none_hides_the_tools(qwen, generator):
    generator.script = SCRIPTS[qwen.style]
    choice = answer(qwen, tools=[WEATHER], tool_choice="none")
    assert "weather" not in generator.requests[-1][0]
    assert (calls(choice), choice.finish_reason) == ([], "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_short_does_not_count_and_may_return_in_the_history(qwen, generator, stream):
    generator.script = SCRIPTS[qwen.style]
    choice = answer(qwen, stream, tools=[WEATHER], stop="01")
    [call] = choice.message.tool_calls
    assert (call.function.arguments.replace(" ", ""), choice.finish_reason) == ('{"city":"750', "stop")
    broken = {"role": "assistant", "tool_calls": [{"id": "c", "function": call.function.to_dict()}]}
    answer(qwen, messages=[*ASK["messages"], broken, {"role": "tool", "content": None}], max_tokens=1)
    assert "750" in generator.requests[-1][0]
    assert "<|im_start|>tool\n<|im_end|>" in generator.requests[-1][0]


@pytest.mark.parametrize("stream", [False, True])
def test_what_only_begins_like_a_call_is_text(qwen, generator, stream):
    generator.script = "See <tool_call> in the manual."
    choice = answer(qwen, stream, tools=[WEATHER], reasoning_effort="none")
    assert (choice.message.content, calls(choice)) == (generator.script, [])


def test_arguments_stream_as_they_come(qwen, generator):
    generator.script = SCRIPTS[qwen.style].replace("75001", "x" * 100)
    events = qwen.events("/v1/chat/completions", **ASK, tools=[WEATHER, CLOCK])
    pieces = [call for event in events for call in event["choices"][0]["delta"].get("tool_calls", [])]
    assert max(len(piece["function"]["arguments"]) for piece in pieces) < 20
    assert [piece["function"]["name"] for piece in pieces if "id" in piece] == ["weather", "clock"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stop", ["END", "\n"])
def test_stop_strings_do_not_count_in_the_reasoning(qwen, generator, stop, stream):
    generator.script = "<think>" * (qwen.style == "json") + "Say END\nlast.</think>\n\nHello END\nmore"
    if qwen.style == "json":
        generator.script = generator.script.replace("<think>", "<think>\n")
    message = answer(qwen, stream, stop=stop).message
    assert message.reasoning_content == "Say END\nlast."
    assert message.content == {"END": "Hello ", "\n": "Hello END"}[stop]


@pytest.mark.parametrize("budget", [0, 5])
def test_a_reasoning_budget(qwen, generator, budget):
    ascii_only = {str(token): -100 for token in range(128, 256)}
    pushed = ascii_only | {str(TAG_IDS["<think>"]): 50 * (qwen.style == "json"), str(EOS): -100}
    pushed |= {str(TAG_IDS[tag]): -100 for tag in ("</think>", "<tool_call>")}
    fields = {"reasoning_budget_tokens": budget, "reasoning_budget_message": "Enough."}
    choice = answer(qwen, logit_bias=pushed, max_tokens=24, logprobs=True, extra_body=fields)
    tokens = [entry.token for entry in choice.logprobs.content][budget + (qwen.style == "json") :]
    assert re.match(r"Enough\.\n?</think>.", "".join(tokens), re.DOTALL)
    assert choice.message.reasoning_content.endswith("Enough.")


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_may_go_on_from_the_last_message(qwen, generator, stream):
    generator.script, messages = " 3", [*ASK["messages"], {"role": "assistant", "content": "1, 2,"}]
    assert (
        answer(qwen, stream, messages=messages, extra_body={"continue_final_message": True}).message.content
        == " 3"
    )
    assert generator.requests[-1][0].endswith("1, 2,")
    echoed = answer(
        qwen, stream, messages=messages, extra_body={"continue_final_message": True, "echo": True}
    )
    assert echoed.message.content == "1, 2, 3"
    answer(qwen, messages=messages)
    assert generator.requests[-1][0].endswith("1, 2,")
    answer(qwen, messages=messages, extra_body={"continue_final_message": False})
    assert "1, 2,<|im_end|>" in generator.requests[-1][0]


def test_a_continued_reply_keeps_to_its_schema(qwen, generator):
    fields = {
        "continue_final_message": True,
        "json_schema": Place.model_json_schema() | {"additionalProperties": False},
    }
    start = {"role": "assistant", "content": '{"north": t'}
    rest = answer(
        qwen, messages=[*ASK["messages"], start], logit_bias=bias({}), extra_body=fields
    ).message.content
    assert json.loads(start["content"] + rest) == {"north": True}
    with pytest.raises(openai.BadRequestError, match="breaks the grammar"):
        answer(qwen, messages=[*ASK["messages"], start | {"content": "No"}], extra_body=fields)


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
    assert "Effort: high." in generator.requests[-1][0]


@pytest.mark.parametrize("seed", range(3))
def test_a_named_function_is_called_once_by_its_schema(qwen, generator, seed):
    named = {"type": "function", "function": {"name": "weather"}}
    choice = answer(qwen, tools=[CLOCK, WEATHER], tool_choice=named, seed=seed, logit_bias=bias({EOS: -9}))
    [(name, arguments)] = calls(choice)
    assert (name, choice.message.content, choice.finish_reason) == ("weather", None, "tool_calls")
    assert Weather.model_validate(arguments, strict=True).model_dump() == arguments


def test_required_calls_may_be_many(qwen, generator):
    choice = answer(qwen, tools=[CLOCK], tool_choice="required", max_tokens=200, logit_bias=bias({EOS: -50}))
    choice.message.tool_calls.pop()  # The limit may have cut it short.
    assert calls(choice)[:2] == [("clock", {})] * 2
    assert choice.finish_reason == "length"


def test_a_strict_tool_is_optional_but_exact(qwen, generator):
    tools, opening = [openai.pydantic_function_tool(Weather)], TAG_IDS["<tool_call>"]
    eager = {
        "logit_bias": bias({TAG_IDS[VALUE_END]: 19, ord('"'): 19, opening: 22}),
        "reasoning_effort": "none",
    }
    reply = qwen.client.chat.completions.parse(**ASK, tools=tools, parallel_tool_calls=False, **eager)
    [call] = reply.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    choice = answer(qwen, tools=tools, logit_bias=bias({opening: -50}))
    assert (calls(choice), choice.finish_reason) == ([], "stop")


@pytest.mark.parametrize("tools", [[], [CLOCK]], ids=len)
def test_json_follows_free_reasoning(qwen, generator, tools):
    pushed = bias({TAG_IDS["<think>"]: 25, TAG_IDS["</think>"]: 24, ord("{"): 11})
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


def test_an_optional_call_is_held_to_a_known_function(qwen, generator):
    eager = bias({TAG_IDS["<tool_call>"]: 50})
    choice = answer(qwen, tools=[CLOCK], parallel_tool_calls=False, reasoning_effort="none", logit_bias=eager)
    assert (calls(choice), choice.finish_reason) == ([("clock", {})], "tool_calls")


def test_a_forced_call_keeps_to_keywords_that_llama_cpp_skips(qwen, generator):
    number = {"type": "integer", "multipleOf": 997, "minimum": 1, "maximum": 1000}
    tool = {
        "name": "f",
        "parameters": {"properties": {"a": number}, "required": ["a"], "additionalProperties": False},
    }
    tools = [{"type": "function", "function": tool}]
    choice = answer(qwen, tools=tools, tool_choice="required", parallel_tool_calls=False, logit_bias=bias({}))
    assert calls(choice) == [("f", {"a": 997})]


@pytest.mark.parametrize(
    "odd", [True, {"$ref": "#"}, {"type": "string", "pattern": "(?<=a"}, {"type": "colour"}]
)
def test_an_optional_tool_may_have_a_schema_that_llama_cpp_cannot_convert(qwen, generator, odd):
    parameters = {"type": "object", "properties": {"a": odd}}
    answer(
        qwen, tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}], max_tokens=1
    )
    assert json.dumps(parameters) in generator.requests[-1][0]


def test_special_text_stays_text_wherever_it_is(qwen, generator):
    def end_tokens(text):
        escaped = json.dumps({"a": text}).replace("<", "\\u003c")
        past = {
            "role": "assistant",
            "reasoning_content": text,
            "tool_calls": [{"function": {"name": "f", "arguments": escaped}}],
        }
        messages = [{"role": "user", "content": text}, past, {"role": "tool", "content": text}]
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        answer(qwen, messages=messages, tools=tools, reasoning_effort=text, max_tokens=1)
        assert generator.requests[-1][0].count(text) >= 6
        return generator.prompts[-1].count(EOS)

    assert end_tokens("<|im_end|>") == end_tokens("harmless") == 4


def test_a_tool_that_no_grammar_can_follow_is_named(qwen, generator):
    broken = {"name": "paint", "parameters": {"properties": {"a": {"type": "colour"}}}}
    with pytest.raises(openai.BadRequestError, match="the parameters of paint"):
        answer(qwen, tools=[{"type": "function", "function": broken}], tool_choice="required")
