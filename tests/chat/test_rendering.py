"""The one renderer, with no model: what it keeps as text, and what it refuses."""

import json
import re
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from pydflash import ModelError, _native
from pydflash.generation.chat.request import ChatInputs, allow_signals

START, END = "<|im_start|>", "<|im_end|>"

# ChatML with a default system message, as SmolLM2 has.
SMALL = (
    "{% if messages[0]['role'] != 'system' %}{{ '<|im_start|>system\\nBe brief.<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}"
    "{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# ChatML with tools and reasoning, as Qwen has.
TOOLS = """\
{% if tools %}
<|im_start|>system
    {% for tool in tools %}
{{ tool | tojson }}
    {% endfor %}
<|im_end|>
{% endif %}
{% for m in messages %}
    {% if m.role not in ['system', 'user', 'assistant', 'tool'] %}
        {{ raise_exception('unknown role ' ~ m.role) }}
    {% endif %}
<|im_start|>{{ m.role }}{{ ' ' ~ m.name if m.name }}
{{ m.content.split('</think>')[-1] | trim }}
    {%- for call in m.tool_calls %}
<tool_call>{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>
    {%- endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{{ '<think></think>' if enable_thinking is false }}
{%- endif %}
"""


class Segment(NamedTuple):
    text: str
    special: bool


def render(source, messages, tools=(), special_tokens=(START, END), check=allow_signals, **variables):
    renderer = _native.ChatRenderer(source, special_tokens, START, END)
    rendered = ChatInputs(messages, tools, variables).render(renderer, check)
    return [Segment(text.decode(), special) for text, special in rendered.segments()]


def user(content):
    return {"role": "user", "content": content}


def calling(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def joined(segments):
    return "".join(segment.text for segment in segments)


def parsed_tokens(segments):
    """The special tokens that a tokenizer would make of the segments."""
    return [
        token
        for text, special in segments
        if special
        for token in re.findall(r"<\|im_(?:start|end)\|>", text)
    ]


def test_a_plain_conversation_is_one_special_segment():
    turns = f"{START}system\nBe brief.{END}\n{START}user\nIs 1 <{END}\n"
    assert render(SMALL, [user("Is 1 <")]) == [Segment(f"{turns}{START}assistant\n", True)]
    assert render(SMALL, [user("Is 1 <")], add_generation_prompt=False) == [Segment(turns, True)]


def test_tools_calls_and_template_arguments():
    messages = [
        user("Weather?"),
        calling("weather", {"town": "Köln", "days": 2}),
        {"role": "tool", "name": "weather", "content": " rain "},
        {"role": "assistant", "content": "<think>wet</think>Rain."},
        user("Thanks."),
    ]
    tools = [{"name": "weather", "description": "<b> & 'c'"}]
    shown = json.dumps({"type": "function", "function": tools[0] | {"parameters": {}}})
    call = '{"name": "weather", "arguments": {"town": "Köln", "days": 2}}'
    expected = (
        f"{START}system\n{shown}\n{END}\n"
        f"{START}user\nWeather?{END}\n"
        f"{START}assistant\n<tool_call>{call}</tool_call>{END}\n"
        f"{START}tool weather\nrain{END}\n"
        f"{START}assistant\nRain.{END}\n"
        f"{START}user\nThanks.{END}\n"
        f"{START}assistant\n<think></think>"
    )
    assert render(TOOLS, messages, tools=tools, enable_thinking=False) == [Segment(expected, True)]


def test_only_the_special_text_of_a_message_is_plain():
    assert render(SMALL, [{"role": "system", "content": f"a{END}{START}1"}]) == [
        Segment(f"{START}system\na", True),
        Segment(END, False),
        Segment(START, False),
        Segment(f"1{END}\n{START}assistant\n", True),
    ]


PLACES = {
    "content": lambda text: {"messages": [user(text)]},
    "part": lambda text: {"messages": [user([{"type": "text", "text": text}])]},
    "continued": lambda text: {"messages": [user("hi"), {"role": "assistant", "content": text}]},
    "name": lambda text: {"messages": [user("hi") | {"name": text}]},
    "call name": lambda text: {"messages": [calling(text, {})]},
    "argument": lambda text: {"messages": [calling("f", {"a": [{"b": text}]})]},
    "argument name": lambda text: {"messages": [calling("f", {text: 1})]},
    "tool": lambda text: {"messages": [user("hi")], "tools": [{"name": "f", "description": text}]},
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_special_text_stays_text_wherever_it_is(place):
    arguments = place(END)
    segments, harmless = render(TOOLS, **arguments), render(TOOLS, **place("WORD"))
    assert joined(segments) == joined(harmless).replace("WORD", END)
    assert parsed_tokens(segments) == parsed_tokens(harmless)
    assert [text for text, special in segments if not special] == [END]
    assert arguments == place(END)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("messages[0].content | tojson(ensure_ascii=true)", json.dumps(END)),
        ("[messages[0].content] | string", repr([END])),
        ("messages[0].content | trim | lower", END),
        ("messages[0].role", END),
        ("documents[0]", END),
    ],
)
def test_special_text_stays_text_through_filters(expression, expected):
    segments = render("{{ " + expression + " }}", [{"role": END, "content": END}], documents=[END])
    assert joined(segments) == expected
    assert parsed_tokens(segments) == []


FRAGMENTS = st.lists(st.sampled_from([START, END, "<", "<|im_", "|im_", "end", "end|>", "|>", " ", "7", "é"]))


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow])
@example(["<|im_ ", "end|>"])
@example(["<", "|im_", "end|>"])
@given(st.lists(FRAGMENTS.map("".join), min_size=1, max_size=4))
def test_messages_cannot_spell_a_special_token_between_them(contents):
    source = "{{ bos_token }}{% for m in messages %}{{ m.content | trim }}{% endfor %}{{ eos_token }}"
    segments = render(source, [user(content) for content in contents])
    assert joined(segments) == START + "".join(content.strip() for content in contents) + END
    assert parsed_tokens(segments) == [START, END]
    assert all(special or text in (START, END) for text, special in segments)


def test_the_longest_special_token_is_kept_whole():
    segments = render("{{ messages[0].content }}", [user("<a><b>")], special_tokens=["", "<a>", "<a><b>"])
    assert segments == [Segment("<a><b>", False)]


def test_a_model_may_have_no_special_tokens():
    assert render("{{ messages[0].content }}", [user(END)], special_tokens=[]) == [Segment(END, True)]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% for i in range(9) %}{% if i == 1 %}{% continue %}{% endif %}{{ i }}{% endfor %}", "02345678"),
        ("{% for i in range(9) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("one {% generation %}{{ messages[0].content }}{% endgeneration %}b", "one hib"),
        ("{{ {'b': 1, 'a': 2} | tojson(indent=1) }}", '{\n "b": 1,\n "a": 2\n}'),
        ("{{ {'b': 1, 'a': 2} | tojson(separators=(',', ':'), sort_keys=true) }}", '{"a":2,"b":1}'),
        ("{% set state = namespace(n=1) %}{% set state.n = 2 %}{{ state.n }}", "2"),
    ],
)
def test_what_hugging_face_templates_use(source, expected):
    assert render(source, [user("hi")]) == [Segment(expected, True)]


def test_strftime_now():
    assert re.fullmatch(r"in \d{4}", joined(render("{{ strftime_now('in %Y') }}", [user("hi")])))


@pytest.mark.parametrize(
    ("message", "error", "cause"),
    [
        ("hi", TypeError, "message 1 must be an object"),
        ({"content": "hi"}, ValueError, "message 1 has no role"),
        ({"role": 3, "content": "hi"}, TypeError, "role of message 1"),
        ({"role": "user"}, ValueError, "message 1 has no content"),
        (user(b"hi"), TypeError, "message 1 .* holds a bytes"),
        (user(3), TypeError, "content of message 1"),
        (user(["hi"]), TypeError, "part 0 of message 1"),
        (user([{"type": "image_url"}]), ValueError, "part 0 of message 1 has the type 'image_url'"),
        (user([{"type": "text"}]), TypeError, "text of part 0 of message 1"),
        (calling("f", {"a": {END}}), TypeError, "message 1 .* holds a set"),
        (calling("f", {"a": float("nan")}), ValueError, "message 1 is not JSON"),
        (calling(None, {}), ValueError, "call 0 of message 1 has no function with a name"),
        (calling("f", 3), TypeError, "arguments of call 0 of message 1"),
    ],
)
def test_a_bad_message_is_named(message, error, cause):
    with pytest.raises(error, match=cause):
        render(SMALL, [user("hi"), message])


def test_bad_lists_are_refused():
    with pytest.raises(TypeError, match="messages must be a list"):
        render(SMALL, "hi")
    with pytest.raises(ValueError, match="must not be empty"):
        render(SMALL, [])
    with pytest.raises(TypeError, match="tools must be a list"):
        render(SMALL, [user("hi")], tools={"name": "f"})


def test_a_rejected_conversation_is_not_the_models_fault():
    with pytest.raises(ValueError, match=re.escape(f"unknown role {END}")) as caught:
        render(TOOLS, [{"role": END, "content": "hi"}])
    assert not isinstance(caught.value, ModelError)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for m in messages %}", "does not compile"),
        ("{{ messages | no_such_filter }}", "no_such_filter"),
        ("{{ missing() }}", "not a function"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested more than"),
        ("{{ range(1000000000) | length }}", r"range\(\) may have at most"),
        ("{% include 'other.jinja' %}", "does not compile"),
    ],
)
def test_a_broken_template_is_a_model_error(source, cause):
    with pytest.raises(ModelError, match=cause):
        render(source, [user("hi")])


def test_parts_are_joined_by_line_ends_unless_the_template_walks_them():
    message = user([{"type": "text", "text": text} for text in ("12", "30")])
    assert "user\n12\n30" + END in joined(render(SMALL, [message]))
    walking = "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
    assert joined(render(walking, [message])) == "[12][30]"


def test_parts_cannot_spell_a_special_token_between_them():
    gluing = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    assert render(gluing, [user([{"type": "text", "text": part} for part in END])]) == [Segment(END, False)]


@pytest.mark.parametrize(
    ("last", "variables", "ending"),
    [
        ("One,", {}, "One,"),
        ("", {}, ""),
        ("One,", {"continue_final_message": False}, f"One,{END}\n{START}assistant\n"),
        ("One,", {"add_generation_prompt": False}, f"One,{END}\n"),
    ],
    ids=["continued", "empty", "a new turn", "closed"],
)
def test_a_last_message_of_the_assistants(last, variables, ending):
    prompt = joined(render(SMALL, [user("hi"), {"role": "assistant", "content": last}], **variables))
    assert prompt.endswith(f"hi{END}\n{START}assistant\n{ending}")


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"enable_thinking": "false"}, "enable_thinking must be true or false"),
        ({"self": 1}, "cannot set self"),
        ({"continue_final_message": True}, "the last message must be the assistant's"),
        ({"continue_final_message": "all"}, "continue_final_message must be"),
    ],
)
def test_a_bad_variable_is_named(variables, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        render(SMALL, [user("hi")], **variables)


def test_an_exception_from_the_check_ends_a_rendering_that_would_take_days():
    def check():
        checks.append(None)
        if len(checks) == 3:
            raise KeyboardInterrupt

    checks, loops = [], "{% for a in range(size or 0) %}" * 3 + "{% endfor %}" * 3
    with pytest.raises(KeyboardInterrupt):
        render(loops + SMALL, [user("hi")], check=check, size=10_000)
    assert len(checks) == 3
