"""Reasoning, content and tool calls come out the same however the text is cut."""

from functools import partial

import pytest

pytest.importorskip("fastapi")

from pydflash.server.splitter import Splitter, Text
from pydflash.server.tools import JsonCalls, TaggedCalls

SCHEMA = {
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "flag": {"type": "boolean"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"type": ["string", "number"]},
        "code": {"$ref": "#/$defs/Code"},
        "loop": {"$ref": "#/$defs/Loop"},
    },
    "$defs": {"Code": {"enum": ["1", "2"]}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}]}},
}
JSON, TAGGED = (partial(calls.read, tools={"f": SCHEMA}) for calls in (JsonCalls(), TaggedCalls()))

CALL = '<tool_call>\n{"name": "f", "arguments": {"count": 1}}\n</tool_call>'
ONE = ("f", {"count": 1})


def split(pieces, thinking, read):
    splitter = Splitter(thinking, read)
    parts = [part for i, piece in enumerate(pieces, 1) for part in splitter.feed(piece, i == len(pieces))]
    texts = [part for part in parts if isinstance(part, Text)]
    joined = (
        "".join(text for field, text in texts if field == name) for name in ("reasoning_content", "content")
    )
    return *joined, [tuple(part) for part in parts if not isinstance(part, Text)]


def check(text, thinking, read, expected):
    cuts = [[text], [*text, ""], *([text[:i], text[i:]] for i in range(len(text) + 1))]
    for pieces in cuts:
        assert split(pieces, thinking, read) == expected, pieces


def tagged(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "thinking", "reasoning", "content"),
    [
        (" plain <b> text \n", False, "", " plain <b> text \n"),
        ("<think>\nso < 2\n\nhm\n</think>\n\nYes. ", False, "so < 2\n\nhm", "Yes. "),
        ("\n<think>\n\n</think>\n\nYes", False, "", "Yes"),
        ("so\n</think>\n\nYes </think>", True, "so", "Yes </think>"),
        ("<think>so</think>Yes", True, "so", "Yes"),
        ("cut short </thi", True, "cut short </thi", ""),
        ("<thi", False, "", "<thi"),
        ("use <think>a</think>", False, "", "use <think>a</think>"),
        ("<think>a</think>b", None, "", "<think>a</think>b"),
        (f"perhaps {CALL}</think>No", True, f"perhaps {CALL}", "No"),
    ],
)
@pytest.mark.parametrize("read", [None, JSON], ids=["no tools", "tools"])
def test_reasoning(text, thinking, read, reasoning, content):
    check(text, thinking, read, (reasoning, content, []))


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (CALL, "", [ONE]),
        (f"\nLet me see.\n\n{CALL}\n{CALL}\n", "\nLet me see.", [ONE, ONE]),
        (f"Before\n{CALL}\nafter", "Before\nafter", [ONE]),
        (f"{CALL}\nafter", "after", [ONE]),
        ('<tool_call>{"name": "g"}</tool_call>', "", [("g", {})]),
        ('<tool_call>{"arguments": "{\\"count\\": 1}", "name": "f"}</tool_call>', "", [ONE]),
        (CALL.replace("1", '"</tool_call>"'), "", [("f", {"count": "</tool_call>"})]),
        (f"<tool_call>oops</tool_call>\n{CALL}", "<tool_call>oops</tool_call>", [ONE]),
    ],
)
def test_json_calls(text, content, calls):
    check(text, False, JSON, ("", content, calls))


@pytest.mark.parametrize(
    "text",
    [
        "a <tool_",
        "a\n" + CALL[:-3],
        CALL.replace("1", "NaN"),
        CALL.replace('"f"', "2"),
        CALL.replace('{"count": 1}', "[1]"),
        tagged(count=1).replace("</parameter>", ""),
        tagged(count=1).replace("</function>", "stray</function>"),
    ],
)
@pytest.mark.parametrize("read", [JSON, TAGGED], ids=["json", "tagged"])
def test_a_broken_call_stays_text(text, read):
    check(text, False, read, ("", text, []))


def test_without_tools_a_call_is_text():
    check(CALL, False, None, ("", CALL, []))


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("text", "12", "12"),
        ("text", '"quoted"', '"quoted"'),
        ("text", "  two\n\nlines </tool_call> </function>\n", "  two\n\nlines </tool_call> </function>\n"),
        ("text", "", ""),
        ("count", "12", 12),
        ("count", "twelve", "twelve"),
        ("flag", "True", True),
        ("maybe", "null", None),
        ("maybe", "12", "12"),
        ("either", "12", 12),
        ("code", "1", "1"),
        ("loop", "1", 1),
        ("unknown", '{"a": [1]}', {"a": [1]}),
    ],
)
def test_tagged_values_take_the_schemas_types(key, text, value):
    check(tagged(**{key: text}), False, TAGGED, ("", "", [("f", {key: value})]))


def test_tagged_calls_after_reasoning():
    text = f"so\n</think>\n\nCalling.\n\n{tagged(count=1, text='a')}\n{tagged()}"
    check(text, True, TAGGED, ("so", "Calling.", [("f", {"count": 1, "text": "a"}), ("f", {})]))


def test_text_is_not_held_longer_than_it_must_be():
    splitter = Splitter(False, JSON)
    released = [[part.text for part in splitter.feed(piece, False)] for piece in ("a <", "tool", "s> b")]
    assert released == [["a"], [], [" <tools> b"]]
