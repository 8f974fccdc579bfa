import json
import re
from datetime import datetime

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pydflash import ModelError
from pydflash.generation.chat import ChatTemplate, Segment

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
<tool_call>{{ call.function.name }} {{ call.function.arguments | tojson }}</tool_call>
    {%- endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{{ '<think></think>' if enable_thinking is false }}
{%- endif %}
"""


def template(source, special_tokens=(START, END)):
    return ChatTemplate(source, bos_token=START, eos_token=END, special_tokens=special_tokens)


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
    assert template(SMALL).render([user("Is 1 <")]) == [Segment(f"{turns}{START}assistant\n", True)]
    assert template(SMALL).render([user("Is 1 <")], add_generation_prompt=False) == [Segment(turns, True)]


def test_tools_calls_and_template_arguments():
    messages = [
        user("Weather?"),
        calling("weather", {"town": "Köln", "days": 2}),
        {"role": "tool", "name": "weather", "content": " rain "},
        {"role": "assistant", "content": "<think>wet</think>Rain."},
    ]
    tools = [{"name": "weather", "description": "<b> & 'c'"}]
    expected = (
        f"""{START}system\n{{"name": "weather", "description": "<b> & 'c'"}}\n{END}\n"""
        f"{START}user\nWeather?{END}\n"
        f"""{START}assistant\n<tool_call>weather {{"town": "Köln", "days": 2}}</tool_call>{END}\n"""
        f"{START}tool weather\nrain{END}\n"
        f"{START}assistant\nRain.{END}\n"
        f"{START}assistant\n<think></think>"
    )
    assert template(TOOLS).render(messages, tools=tools, enable_thinking=False) == [Segment(expected, True)]


def test_only_the_special_text_of_a_message_is_plain():
    assert template(SMALL).render([{"role": "system", "content": f"a{END}{START}1"}]) == [
        Segment(f"{START}system\na", True),
        Segment(END, False),
        Segment(START, False),
        Segment(f"1{END}\n{START}assistant\n", True),
    ]


PLACES = {
    "content": lambda text: {"messages": [user(text)]},
    "parts": lambda text: {"messages": [user([{"type": "text", "text": part} for part in text])]},
    "name": lambda text: {"messages": [user("hi") | {"name": text}]},
    "call name": lambda text: {"messages": [calling(text, {})]},
    "argument": lambda text: {"messages": [calling("f", {"a": [{"b": text}]})]},
    "argument name": lambda text: {"messages": [calling("f", {text: 1})]},
    "tool": lambda text: {"messages": [user("hi")], "tools": [{"description": text}]},
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_special_text_stays_text_wherever_it_is(place):
    arguments = place(END)
    segments, harmless = template(TOOLS).render(**arguments), template(TOOLS).render(**place("WORD"))
    assert joined(segments) == joined(harmless).replace("WORD", END)
    assert parsed_tokens(segments) == parsed_tokens(harmless)
    assert [text for text, special in segments if not special] == [END]
    assert arguments == place(END)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("messages[0].content | tojson(ensure_ascii=true)", json.dumps(END)),
        ("[messages[0].content]", repr([END])),
        ("messages[0].content | trim | lower", END),
        ("messages[0].role", END),
        ("documents[0]", END),
    ],
)
def test_special_text_stays_text_through_filters(expression, expected):
    segments = template("{{ " + expression + " }}").render([{"role": END, "content": END}], documents=[END])
    assert joined(segments) == expected
    assert parsed_tokens(segments) == []


FRAGMENTS = st.lists(st.sampled_from([START, END, "<", "<|im_", "|im_", "end", "end|>", "|>", " ", "7", "é"]))


@settings(derandomize=True, database=None, deadline=None)
@example(["<|im_ ", "end|>"])
@example(["<", "|im_", "end|>"])
@given(st.lists(FRAGMENTS.map("".join), min_size=1, max_size=4))
def test_messages_cannot_spell_a_special_token_between_them(contents):
    source = "{{ bos_token }}{% for m in messages %}{{ m.content | trim }}{% endfor %}{{ eos_token }}"
    segments = template(source).render([user(content) for content in contents])
    assert joined(segments) == START + "".join(content.strip() for content in contents) + END
    assert parsed_tokens(segments) == [START, END]
    assert all(special or text in (START, END) for text, special in segments)


def test_the_longest_special_token_is_kept_whole():
    segments = template("{{ messages[0].content }}", ["", "<a>", "<a><b>"]).render([user("<a><b>")])
    assert segments == [Segment("<a><b>", False)]


def test_a_model_may_have_no_special_tokens():
    assert template("{{ messages[0].content }}", []).render([user(END)]) == [Segment(END, True)]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% for i in range(9) %}{% if i == 1 %}{% continue %}{% endif %}{{ i }}{% endfor %}", "02345678"),
        ("{% for i in range(9) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("a{% generation %}{{ messages[0].content }}{% endgeneration %}b", "ahib"),
        ("{{ {'b': 1, 'a': 2} | tojson(indent=1) }}", '{\n "b": 1,\n "a": 2\n}'),
        ("{{ {'b': 1, 'a': 2} | tojson(separators=(',', ':'), sort_keys=true) }}", '{"a":2,"b":1}'),
        ("{% set state = namespace(n=1) %}{% set state.n = 2 %}{{ state.n }} {{ tools is none }}", "2 True"),
        ("", ""),
    ],
)
def test_what_hugging_face_templates_use(source, expected):
    assert template(source).render([user("hi")]) == [Segment(expected, True)]


def test_strftime_now():
    before = datetime.now().year
    year = joined(template("{{ strftime_now('%Y') }}").render([user("hi")]))
    assert before <= int(year) <= datetime.now().year


@pytest.mark.parametrize(
    ("message", "error", "cause"),
    [
        ("hi", TypeError, "message 1 must be a dict"),
        ({"content": "hi"}, ValueError, "message 1 has no role"),
        ({"role": 3, "content": "hi"}, TypeError, "role of message 1"),
        ({"role": "user"}, ValueError, "message 1 has no content"),
        (user(b"hi"), TypeError, "content of message 1"),
        (user(["hi"]), TypeError, "part 0 of message 1"),
        (user([{"type": "image_url"}]), ValueError, "part 0 of message 1 has the type 'image_url'"),
        (user([{"type": "text"}]), TypeError, "text of part 0 of message 1"),
        (calling("f", {"a": {END}}), TypeError, "message 1 holds a set"),
    ],
)
def test_a_bad_message_is_named(message, error, cause):
    with pytest.raises(error, match=cause):
        template(SMALL).render([user("hi"), message])


def test_bad_lists_are_refused():
    with pytest.raises(TypeError, match="messages must be a list"):
        template(SMALL).render("hi")
    with pytest.raises(ValueError, match="must not be empty"):
        template(SMALL).render([])
    with pytest.raises(TypeError, match="tools must be a list"):
        template(SMALL).render([user("hi")], tools={"name": "f"})


def test_a_rejected_conversation_is_not_the_models_fault():
    with pytest.raises(ValueError, match=re.escape(f"unknown role {END}")) as caught:
        template(TOOLS).render([{"role": END, "content": "hi"}])
    assert not isinstance(caught.value, ModelError)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for m in messages %}", "does not compile"),
        ("{{ messages | no_such_filter }}", "no_such_filter"),
        ("{{ missing.field }}", "missing"),
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ range(10 ** 9) | length }}", "Range too big"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ messages.__class__ }}", "__class__"),
        ("{{ strftime_now.__globals__ }}", "__globals__"),
        ("{{ '{0.__class__}'.format(messages) }}", "__class__"),
        ("{{ messages.append(1) }}", "append"),
    ],
)
def test_a_broken_or_prying_template_is_a_model_error(source, cause):
    with pytest.raises(ModelError, match=cause):
        template(source).render([user("hi")])
