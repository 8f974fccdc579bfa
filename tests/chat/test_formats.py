"""Each chat template that llama.cpp bundles. What a template writes for a past turn stands for the model."""

import json
import os

import pytest

from pydflash.generation.chat.prompt import ChatPrompt
from pydflash.generation.chat.request import ChatInputs
from tests.chat.replies import load, longest_reply, markup_of, read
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
MISREAD_CONTINUATION = {"google-translategemma-4b-it", "Qwen3-ASR"}
CHATS = [name for name in TEMPLATES if not name.endswith("-tts")]

pytestmark = pytest.mark.skipif(not TEMPLATES, reason="needs the pinned llama.cpp source")


@pytest.fixture(scope="module", params=CHATS or [None])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def chat(name, target):
    """Makes the prompt of a request's fields."""

    def prompt(messages=ASK, thinking=False, **fields):
        request = ChatInputs(messages, variables={"enable_thinking": thinking}, **fields)
        return ChatPrompt(generator.tokenizer, request)

    with load(target, chat_template=TEMPLATES[name].read_text()) as generator:
        yield prompt


def written(chat, message, **fields):
    """Guesses at the reply that stands for the assistant's message. Templates differ in where it begins."""
    prompt, messages = chat(**fields), [*ASK, {"role": "assistant", **message}]
    whole = chat(messages, **fields, add_generation_prompt=False, continue_final_message=False).text
    parting = len(os.path.commonprefix([prompt.text, whole]))  # noqa: RUF071  They are no paths.
    closings = ["", *prompt.markup().reasoning_ends[:1]]
    for start in sorted(range(max(0, parting - 60), parting + 40), key=lambda start: abs(start - parting)):
        for closing in closings:
            yield closing + whole[start:]


def first_allowed(prompt, guesses, key, **options):
    markup = markup_of(prompt, **options)
    replies = filter(None, (longest_reply(markup, guess) for guess in guesses))
    return next(reply for reply in replies if key in read(prompt, [reply]))


def test_a_call_passes_the_grammars_and_is_read_however_it_is_cut(name, chat):
    forced, optional = chat(tools=TOOLS, must_call=True), chat(tools=TOOLS)
    assert "weather" in optional.text
    if name in NO_ROUND_TRIP:
        pytest.skip("the template does not write calls as llama.cpp reads them")
    reply = first_allowed(forced, written(chat, {"tool_calls": [CALL]}, tools=TOOLS), "Call")
    whole = read(forced, [reply])
    assert whole == {"Call": "weather", "Arguments": whole["Arguments"]}
    assert json.loads(whole["Arguments"]) == ARGUMENTS
    assert read(optional, [reply]) == read(optional, list(reply)) == whole
    assert longest_reply(markup_of(optional), reply) == reply
    assert longest_reply(markup_of(forced), reply.replace("weather", "whether")) is None


def test_arguments_may_come_in_any_order(name, chat):
    def tool(required, **properties):
        properties = {key: schema | {"description": "A."} for key, schema in properties.items()}
        return {"type": "object", "properties": properties, "required": required}

    def tools(parameters):
        return [{"name": "weather", "description": "Looks.", "parameters": parameters}]

    if name in NO_ROUND_TRIP:
        pytest.skip("the template does not write calls as llama.cpp reads them")
    # Some templates sort the arguments, so the call is written in order and its names are swapped later.
    text, number = {"type": "string"}, {"type": "integer"}
    inner = tool([], qx=number, qy=number)
    in_order = tools(tool([], qa=text, qb=number, qc=text, qd=inner))
    arguments = {"qa": "x", "qb": 2, "qc": "y", "qd": {"qx": 3, "qy": 4}}
    call = {"id": CALL["id"], "function": {"name": "weather", "arguments": arguments}}
    # Seed's template writes an object as Python does, and MiniCPM5's leaves it out.
    guesses = (
        guess.replace("'", '"').replace('"qd"></', f'"qd">{json.dumps(arguments["qd"])}</')
        for guess in written(chat, {"tool_calls": [call]}, tools=in_order)
    )
    reply = first_allowed(chat(tools=in_order, must_call=True), guesses, "Call")
    for old, new in {"qa": "pd", "qb": "pc", "qc": "pb", "qd": "pa", "qx": "py", "qy": "px"}.items():
        reply = reply.replace(old, new)

    backwards = tools(tool(["pa", "pc"], pa=tool([], px=number, py=number), pb=text, pc=number, pd=text))
    for prompt in chat(tools=backwards), chat(tools=backwards, must_call=True):
        assert longest_reply(markup_of(prompt), reply) == reply
    found = json.loads(read(prompt, list(reply))["Arguments"])
    assert found == {"pd": "x", "pc": 2, "pb": "y", "pa": {"py": 3, "px": 4}}


def test_reasoning_may_mention_calls(name, chat):
    prompt = chat(tools=TOOLS, thinking=True)
    markup = markup_of(prompt)
    if name in NO_ROUND_TRIP or not markup.reasoning_start:
        pytest.skip("the format has no tags for reasoning, or none for calls")
    if markup.reasoning_ends[0] in markup.lead_in:
        pytest.skip("the template closes the reasoning itself")
    forced = chat(tools=TOOLS, must_call=True)
    call = first_allowed(forced, written(chat, {"tool_calls": [CALL]}, tools=TOOLS), "Call")
    for tag in (markup.reasoning_start, *markup.reasoning_ends, "<|open|>response<|sep|>"):  # Kimi K3's end
        call = call.replace(tag, "").strip()
    thought = f"It starts as {call[: call.index('weather')]} here. All of it is {call} Not now."
    opening = "" if markup.reasoning_start in markup.lead_in else markup.reasoning_start
    header = "<|message_model|>" if name == "thinkingmachines-Inkling-2-Small" else ""
    reply = header + opening + thought + markup.reasoning_ends[0]
    assert longest_reply(markup, reply) == reply
    for found in read(prompt, [reply]), read(prompt, list(reply)):
        assert found.pop("reasoning_content").lstrip() == thought
        assert found == {}


def test_a_request_can_forbid_a_second_call(name, chat):
    single, many = (chat(tools=TOOLS, must_call=True, parallel_calls=on) for on in (False, True))
    if name in NO_ROUND_TRIP | COMMA_BETWEEN_CALLS or "single tool-calls" in TEMPLATES[name].read_text():
        pytest.skip("the template does not write two calls as llama.cpp reads them")
    one = first_allowed(single, written(chat, {"tool_calls": [CALL]}, tools=TOOLS), "Call")
    both = first_allowed(many, written(chat, {"tool_calls": [CALL, CALL]}, tools=TOOLS), "Call")
    # Where one tag closes all calls, no start of the two is a whole reply.
    allowed = longest_reply(markup_of(single), both) or one
    assert read(single, [allowed])["Call"] == "weather"


def test_a_schema_holds_the_content(name, chat):
    prompt, options = chat(), {"json_schema": {"const": [1234567]}}
    markup = markup_of(prompt, **options)
    if not markup.grammar:  # The content is all of the reply.
        assert prompt.options(options)["json_schema"] == options["json_schema"]
        assert read(prompt, ["[1234567]"]) == {"content": "[1234567]"}
        return
    reply = first_allowed(prompt, written(chat, {"content": "[1234567]"}), "content", **options)
    assert json.loads(read(prompt, list(reply))["content"]) == [1234567]
    assert not longest_reply(markup, reply.replace("1234567", "7654321"))


@pytest.mark.parametrize("thinking", [False, True])
def test_a_last_message_of_the_assistants_is_continued(name, chat, thinking):
    prompt = chat([*ASK, {"role": "assistant", "content": "One, two,"}], thinking)
    assert prompt.text.endswith("One, two,")
    if name in MISREAD_CONTINUATION:
        pytest.skip("llama.cpp's parser drops the first space, or takes the text for reasoning")
    assert read(prompt, list(" three")) == {"content": " three"}


def test_no_part_of_a_message_is_lost(chat):
    def parts(role):
        return [{"type": "text", "text": f"{role}-{place}"} for place in (1, 2)]

    call = {"role": "assistant", "tool_calls": [CALL]}
    result = {"role": "tool", "tool_call_id": CALL["id"], "content": parts("result")}
    messages = [{"role": role, "content": parts(role)} for role in ("system", "user", "assistant")]
    prompt = chat([*messages, ASK[1], call, result, messages[2], ASK[1]], tools=TOOLS).text
    texts = [part["text"] for role in ("system", "user", "assistant", "result") for part in parts(role)]
    assert [text for text in texts if text not in prompt] == []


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
    assert kept in chat(history, thinking=True).text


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
    prompt = chat(history, tools=TOOLS).text
    assert [
        said for said in ("Rule one.", "Be brief.", "Sunshine.", "Rule two.", "Snow?") if said not in prompt
    ] == []


@pytest.mark.parametrize("must_call", [False, True])
def test_with_one_argument_and_nothing_replaced_the_grammar_is_llama_servers(chat, must_call):
    parameters = PARAMETERS | {"properties": {"city": PARAMETERS["properties"]["city"]}, "required": ["city"]}
    turn = chat(tools=[TOOLS[0]["function"] | {"parameters": parameters}], must_call=must_call)._turn
    assert turn.own_grammar in ("", turn.grammar(not must_call, {}))
