"""`Generator.chat`: tools, reasoning and typed answers, whole and streamed, and as the server gives them."""

import asyncio
import json
import pickle
from typing import Literal

import pytest

import pydflash
from tests.server import models
from tests.server.models import TAG_IDS, VALUE_END
from tests.server.servers import Steered, threaded
from tests.support.tokenizer import EOS

pydantic = pytest.importorskip("pydantic")

ASK = [{"role": "user", "content": "Rain?"}]
CLOCK = {"type": "function", "function": {"name": "clock"}}
SCRIPTS = {
    "json": "<think>\nI should look.\n</think>\n\nOne moment…\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln", "days": 2}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
    "tagged": "I should look.\n</think>\n\nOne moment…\n\n<tool_call>\n<function=weather>\n"
    "<parameter=city>\nKöln\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
}
# A random model closes a tag only if it is pushed.
BRIEF = {"seed": 1, "logit_bias": {TAG_IDS["</think>"]: 12, TAG_IDS[VALUE_END]: 12, ord('"'): 11, EOS: 12}}


def weather(city: str, days: Literal[1, 2] = 1):
    """Gives the forecast."""


class Answer(pydantic.BaseModel):
    """Says whether it rains."""

    rain: bool
    sky: Literal["clear", "grey"]


@pytest.fixture(scope="module", params=SCRIPTS)
def loaded(request, tmp_path_factory, target):
    file = models.target(tmp_path_factory.mktemp("models") / "target.gguf", request.param)
    with Steered(file, n_ctx=1024) as generator:
        generator.style = request.param
        yield generator


@pytest.fixture
def generator(loaded):
    loaded.script = None
    return loaded


@pytest.fixture
def scripted(generator):
    generator.script = SCRIPTS[generator.style]
    return generator


def calls(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


def test_content_reasoning_and_calls_come_apart(scripted):
    reply = scripted.chat(ASK, tools=[weather, CLOCK])
    assert (reply.reasoning, reply.content, reply.finish_reason) == (
        "I should look.",
        "One moment…",
        "tool_calls",
    )
    assert calls(reply) == [("weather", {"city": "Köln", "days": 2}), ("clock", {})]
    assert (reply.output.text, reply.parsed) == (scripted.script, None)
    assert pickle.loads(pickle.dumps(reply)) == reply


def test_a_stream_joins_to_its_reply(scripted):
    *chunks, last = every = list(scripted.stream_chat(ASK, tools=[weather, CLOCK]))
    assert len(chunks) > 20 and not any(chunk.reply for chunk in chunks)
    assert "".join(chunk.content for chunk in every) == last.reply.content == "One moment…"
    assert "".join(chunk.reasoning for chunk in every) == last.reply.reasoning == "I should look."
    deltas = [delta for chunk in every for delta in chunk.tool_calls]
    assert len(last.reply.tool_calls) == 2 < len(deltas)
    for number, call in enumerate(last.reply.tool_calls):
        own = [delta for delta in deltas if delta.number == number]
        assert {(delta.id, delta.name) for delta in own} == {(call.id, call.name)}
        assert json.loads("".join(delta.arguments for delta in own)) == call.arguments


def test_a_dropped_stream_frees_its_slot(generator):
    next(generator.stream_chat(ASK, ignore_eos=True))
    assert not generator.step()


def test_a_reply_and_its_results_go_back_into_the_chat(scripted):
    reply = scripted.chat(ASK, tools=[weather, CLOCK])
    first, second = reply.tool_calls
    messages = [*ASK, reply.message, first.result({"rain": "süß"}), second.result("Noon.")]
    scripted.chat(messages, tools=[weather, CLOCK], max_tokens=1)
    prompt = scripted.requests[-1][0]
    for part in "Gives the forecast.", "I should look.", "Köln", 'tool\n{"rain": "süß"}', "tool\nNoon.":
        assert part in prompt


def test_a_call_that_is_cut_short_is_left_out(scripted):
    tokens = scripted.chat(ASK, tools=[weather, CLOCK], temperature=0).output.tokens
    cut = next(i for i in range(len(tokens)) if "Köln" in scripted.detokenize(tokens[:i]))
    reply = scripted.chat(ASK, tools=[weather, CLOCK], temperature=0, max_tokens=cut)
    assert (reply.finish_reason, reply.tool_calls, reply.content) == ("length", [], "One moment…")
    assert "tool_calls" not in reply.message


def test_reasoning_can_be_hidden_left_in_place_or_turned_off(scripted):
    assert scripted.chat(ASK, include_reasoning=False).reasoning == ""
    assert "I should look." in scripted.chat(ASK, reasoning_format="none").content
    for off in {"enable_thinking": False}, {"reasoning_effort": "none"}:
        scripted.chat(ASK, max_tokens=1, **off)
        assert scripted.requests[-1][0].endswith("</think>\n\n")


@pytest.mark.parametrize("choice", [Answer, {"type": "function", "function": {"name": "Answer"}}])
def test_a_named_tool_is_called_once(generator, choice):
    reply = generator.chat(ASK, tools=[CLOCK, Answer], tool_choice=choice, **BRIEF)
    [(name, arguments)] = calls(reply)
    assert name == "Answer" and Answer.model_validate(arguments, strict=True)
    assert "Says whether it rains." in generator.requests[-1][0]


def test_tool_choice_none_hides_the_tools(generator):
    generator.chat(ASK, tools=[CLOCK], tool_choice="none", max_tokens=1)
    assert generator.prompts[-1] == generator.encode(ASK)


def test_an_answer_is_parsed_by_its_model_or_schema(generator):
    typed = generator.chat(ASK, response_format=Answer, **BRIEF)
    assert isinstance(typed.parsed, Answer)
    schema = Answer.model_json_schema()
    for options in (
        {"response_format": schema},
        {"response_format": {"type": "json_object", "schema": schema}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
        {"json_schema": json.dumps(schema)},
    ):
        assert generator.chat(ASK, **options, **BRIEF).parsed == typed.parsed.model_dump()
    assert generator.chat(ASK, response_format={"type": "text"}, max_tokens=2).parsed is None
    with pytest.raises(ValueError, match="cut short"):
        _ = generator.chat(ASK, response_format=Answer, max_tokens=2).parsed


def test_asyncio_gets_the_same_reply(generator):
    options = {"tools": [Answer], "tool_choice": Answer, **BRIEF}

    async def both():
        chunks = [chunk async for chunk in generator.astream_chat(ASK, **options)]
        return await generator.achat(ASK, **options), chunks[-1].reply

    expected = calls(generator.chat(ASK, **options))
    assert expected and [calls(reply) for reply in asyncio.run(both())] == [expected] * 2


def test_the_server_gives_the_same_prompt_and_reply(generator):
    pytest.importorskip("fastapi")
    tool = {"type": "function", "function": {"name": "answer", "parameters": Answer.model_json_schema()}}
    fields = {"tools": [CLOCK, tool], "tool_choice": tool, "reasoning_effort": "low", **BRIEF}
    reply = generator.chat(ASK, **fields)
    with threaded(Steered(generator.info.target, n_ctx=1024)) as server:
        [choice] = server.post("/v1/chat/completions", messages=ASK, **fields)["choices"]
        assert server.generator.prompts[-1] == generator.prompts[-1]
    [call] = choice["message"]["tool_calls"]
    assert [(call["function"]["name"], json.loads(call["function"]["arguments"]))] == calls(reply)
    assert choice["message"].get("reasoning_content", "") == reply.reasoning


def by_position(city, /):
    pass


def of_no_json_type(generator: pydflash.Generator):
    pass


@pytest.mark.parametrize(
    ("messages", "options", "error", "named"),
    [
        ("Rain?", {}, TypeError, "messages must be a list such as"),
        ([], {}, ValueError, "at least one"),
        (["Rain?"], {}, TypeError, "message 0"),
        (ASK, {"tools": weather}, TypeError, "tools must be a list"),
        (ASK, {"tools": [dict]}, TypeError, "a tool must be"),
        (ASK, {"tools": [by_position]}, TypeError, "by_position must take all"),
        (ASK, {"tools": [of_no_json_type]}, TypeError, "of_no_json_type has no JSON schema"),
        (ASK, {"tools": [{"type": "function", "function": {}}]}, ValueError, "name"),
        (ASK, {"tools": [CLOCK], "tool_choice": "any"}, ValueError, "tool_choice: expected"),
        (ASK, {"tools": [CLOCK], "tool_choice": weather}, ValueError, "tools does not have"),
        (ASK, {"response_format": dict}, TypeError, "pydantic model, not dict"),
        (ASK, {"response_format": {"type": "json_schema"}}, ValueError, "needs json_schema.schema"),
        (ASK, {"response_format": Answer, "grammar": 'root ::= "a"'}, ValueError, "not both"),
        (ASK, {"reasoning_format": "raw"}, ValueError, "reasoning_format: expected"),
        (ASK, {"continue_final_message": True}, ValueError, "must be the assistant's"),
        (ASK, {"stream": True}, TypeError, "stream_chat"),
        (ASK, {"tool_choise": "auto"}, TypeError, "did you mean 'tool_choice'"),
    ],
)
def test_a_bad_chat_is_refused_at_once(generator, messages, options, error, named):
    for call in generator.chat, generator.stream_chat:
        with pytest.raises(error, match=named):
            call(messages, **options)
