"""Each chat template that llama.cpp bundles. What a template writes for a past turn stands for the model."""

import json
import os
from collections import defaultdict

import pytest

import pydflash
from pydflash import _native
from tests.support.grammars import END
from tests.support.llama_source import LLAMA_SOURCE

TEMPLATES = {file.stem: file for file in sorted(LLAMA_SOURCE.glob("models/templates/*.jinja"))}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "description": "How long."},
    },
    "required": ["city", "days"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Looks.", "parameters": PARAMETERS}}
]
ARGUMENTS = {"city": "Köln <a>", "days": 2}
ASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]
CALL = {"id": "functions.weather:0", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}


# With these, llama.cpp's own grammar cannot match what the template writes, or the template writes no calls.
NO_ROUND_TRIP = {
    "Mistral-Small-3.2-24B-Instruct-2506",
    "upstage-Solar-Open-100B",
    "LFM2-8B-A1B",
    "LFM2.5-Instruct",
}
COMMA_BETWEEN_CALLS = {"MiniMax-M1", "MiniMax-M2"}  # in llama.cpp's grammar, but not in the template
CHATS = [name for name in TEMPLATES if not name.endswith("-tts")]

pytestmark = pytest.mark.skipif(not TEMPLATES, reason="needs the pinned llama.cpp source")


@pytest.fixture(scope="module", params=CHATS or [None])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def chat(name, files):
    """Makes the prompt of a request's fields."""
    from pydflash.server.chat_prompt import ChatPrompt, Templates
    from pydflash.server.conversation import ChatBody
    from pydflash.server.settings import Settings

    source = TEMPLATES[name].read_text()
    with pydflash.Generator(files["plain"], False, device="cpu", n_ctx=32, chat_template=source) as generator:
        templates = Templates(generator, Settings("tiny"))
        yield lambda **fields: ChatPrompt(templates, ChatBody.of({"messages": ASK, **fields}))


def text(prompt):
    return "".join(segment.text for segment in prompt.segments)


def written(chat, message, **fields):
    """Guesses at the reply that stands for the assistant's message. Templates differ in where it begins."""
    prompt = chat(**fields)
    whole = text(
        chat(**fields, messages=[*ASK, {"role": "assistant", **message}], add_generation_prompt=False)
    )
    parting = len(os.path.commonprefix([text(prompt), whole]))  # noqa: RUF071  They are no paths.
    for start in sorted(range(max(0, parting - 60), parting + 40), key=lambda start: abs(start - parting)):
        for closing in "", *prompt.options()["markup"].reasoning_ends[:1]:
            yield closing + whole[start:]


def longest_reply(markup, reply):
    """The longest start of `reply` after which the grammar lets the model stop."""
    matcher, start, longest = _native.ByteMatcher(markup.grammar), len(markup.lead_in.encode()), None
    data = (markup.lead_in + reply).encode()
    for length, byte in enumerate(data, 1):
        if not matcher.allows(byte):
            break
        matcher.accept(byte)
        longest = data[start:length] if length >= start and matcher.allows(END) else longest
    return None if longest is None else longest.decode()


def read(prompt, pieces):
    reader, message = prompt.reader(), defaultdict(str)
    for number, piece in enumerate(pieces, 1):
        for part in reader.feed(piece, last=number == len(pieces)):
            key = getattr(part, "field", type(part).__name__)
            message[key] += part[-1]
    return dict(message)


def first_allowed(prompt, guesses, key):
    markup = prompt.options()["markup"]
    replies = filter(None, (longest_reply(markup, guess) for guess in guesses))
    return next(reply for reply in replies if key in read(prompt, [reply]))


def test_a_call_passes_the_grammars_and_is_read_however_it_is_cut(name, chat):
    fields = {"tools": TOOLS, "enable_thinking": False}
    forced, optional = chat(**fields, tool_choice="required"), chat(**fields)
    assert "weather" in text(optional)
    if name in NO_ROUND_TRIP:
        return
    reply = first_allowed(forced, written(chat, {"tool_calls": [CALL]}, **fields), "Call")
    whole = read(forced, [reply])
    assert whole == {"Call": "weather", "Arguments": whole["Arguments"]}
    assert json.loads(whole["Arguments"]) == ARGUMENTS
    assert read(optional, [reply]) == read(optional, list(reply)) == whole
    assert longest_reply(optional.options()["markup"], reply) == reply
    assert longest_reply(forced.options()["markup"], reply.replace("weather", "whether")) is None


def test_a_request_can_forbid_a_second_call(name, chat):
    fields = {"tools": TOOLS, "enable_thinking": False}
    single, many = (chat(**fields, tool_choice="required", parallel_tool_calls=on) for on in (False, True))
    if name in NO_ROUND_TRIP | COMMA_BETWEEN_CALLS or "single tool-calls" in TEMPLATES[name].read_text():
        return
    one = first_allowed(single, written(chat, {"tool_calls": [CALL]}, **fields), "Call")
    both = first_allowed(many, written(chat, {"tool_calls": [CALL, CALL]}, **fields), "Call")
    # Where one tag closes all calls, no start of the two is a whole reply.
    allowed = longest_reply(single.options()["markup"], both) or one
    assert read(single, [allowed])["Call"] == "weather"


def test_a_schema_holds_the_content(name, chat):
    fields = {"enable_thinking": False, "json_schema": {"const": [1234567]}}
    prompt = chat(**fields)
    if not prompt.options()["markup"].grammar:  # The content is all of the reply.
        assert prompt.options()["json_schema"] == fields["json_schema"]
        assert read(prompt, ["[1234567]"]) == {"content": "[1234567]"}
        return
    reply = first_allowed(prompt, written(chat, {"content": "[1234567]"}, **fields), "content")
    assert json.loads(read(prompt, list(reply))["content"]) == [1234567]
    assert not longest_reply(prompt.options()["markup"], reply.replace("1234567", "7654321"))


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("Mistral-Small-3.2-24B-Instruct-2506", "[CALL_ID]abcdefghi["),
        ("meetkai-functionary-medium-v3.2", '{"city":  "Oslo"}'),
        ("deepseek-ai-DeepSeek-V4", "<think>Clouds.</think>No."),
    ],
    indirect=["name"],
)
def test_the_past_is_kept_as_llama_server_keeps_it(name, kept, chat):
    call = {"id": "abcdefghi", "function": {"name": "weather", "arguments": '{"city":  "Oslo"}'}}
    calling = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": "Sunshine."},
    ]
    answer = {"role": "assistant", "reasoning_content": "Clouds.", "content": "No."}
    history = [*ASK, *([] if "think" in kept else calling), answer, {"role": "user", "content": "Snow?"}]
    assert kept in text(chat(messages=history, enable_thinking=True))


def test_an_agents_history_is_rendered(name, chat):
    history = [
        {"role": "developer", "content": "Rule one."},
        *ASK,
        {"role": "assistant", "tool_calls": [CALL | {"id": "toolu_0123456789"}]},
        {"role": "tool", "tool_call_id": "toolu_0123456789", "content": "Sunshine."},
        {"role": "assistant", "content": "No."},
        {"role": "system", "content": "Rule two."},
        {"role": "user", "content": "Snow?"},
    ]
    prompt = text(chat(messages=history, tools=TOOLS))
    assert [
        said for said in ("Rule one.", "Be brief.", "Sunshine.", "Rule two.", "Snow?") if said not in prompt
    ] == []


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_with_nothing_replaced_the_grammar_is_llama_servers(name, choice):
    from pydflash.server.chat_format import ChatFormat, Inputs

    turn = ChatFormat(TEMPLATES[name].read_text()).apply(Inputs(ASK, TOOLS, choice))
    assert turn.own_grammar in ("", turn.grammar(choice == "auto", {}))
