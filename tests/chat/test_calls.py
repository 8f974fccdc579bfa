"""The grammar and the reading of calls: the arguments' order, schemas that are relaxed, and reasoning."""

import itertools
import json

import pytest

from pydflash.generation.chat.calls import ToolError
from pydflash.generation.chat.prompt import ChatPrompt
from pydflash.generation.chat.request import ChatInputs
from tests.chat.replies import load, longest_reply, markup_of, read
from tests.server.models import TEMPLATES

NUMBER = {"type": "integer"}


class Format:
    """Qwen's calls as JSON, or with a tag for each argument."""

    def __init__(self, style, tokenizer):
        self.style, self.tokenizer = style, tokenizer
        self.opening = "<think>\n" if style == "json" else ""

    def prompt(self, properties, required=(), strict=False, thinking=False, **fields):
        parameters = {"type": "object", "properties": properties, "required": list(required)}
        tools = [{"name": "f", "parameters": parameters, "strict": strict}]
        request = ChatInputs(
            [{"role": "user", "content": "Go."}], tools, {"enable_thinking": thinking}, **fields
        )
        return ChatPrompt(self.tokenizer, request)

    def call(self, pairs):
        if self.style == "json":
            arguments = ", ".join(f'"{name}": {json.dumps(value)}' for name, value in pairs)
            return f'<tool_call>\n{{"name": "f", "arguments": {{{arguments}}}}}\n</tool_call>'
        arguments = "".join(
            f"<parameter={name}>\n{json.dumps(value)}\n</parameter>\n" for name, value in pairs
        )
        return f"<tool_call>\n<function=f>\n{arguments}</function>\n</tool_call>"


@pytest.fixture(scope="module", params=["json", "tagged"])
def qwen(request, target):
    with load(target, chat_template=TEMPLATES[request.param]) as generator:
        yield Format(request.param, generator.tokenizer)


def allows(markup, reply):
    return longest_reply(markup, reply) == reply


@pytest.mark.parametrize("fields", [{}, {"strict": True}, {"must_call": True}], ids=str)
def test_a_call_has_its_required_arguments_in_any_order_and_none_twice(qwen, fields):
    prompt = qwen.prompt(dict.fromkeys("abc", NUMBER), "ac", **fields)
    markup = markup_of(prompt)
    for names in itertools.chain(*(itertools.product("abc", repeat=count) for count in range(4))):
        pairs = [(name, ord(name)) for name in names]
        is_valid = {"a", "c"} <= set(names) and len(set(names)) == len(names)
        assert allows(markup, qwen.call(pairs)) == is_valid, names
        assert not is_valid or json.loads(read(prompt, [qwen.call(pairs)])["Arguments"]) == dict(pairs)


@pytest.mark.parametrize("required", [2, 9])
def test_no_argument_of_a_large_tool_is_lost(qwen, required):
    names = [f"p{number}" for number in range(100)]
    prompt = qwen.prompt(dict.fromkeys(names, NUMBER), names[:required])
    optional = names[: required - 1 : -1]
    pairs = [(name, 1) for name in [*optional[:80], names[0], *optional[80:], *names[1:required]]]
    assert allows(markup_of(prompt), qwen.call(pairs))
    assert json.loads(read(prompt, [qwen.call(pairs)])["Arguments"]) == dict(pairs)
    assert not allows(markup_of(prompt), qwen.call(pairs[:-1]))


@pytest.mark.parametrize("strict", [False, True])
def test_hundreds_of_tools_fit_in_a_grammar_and_the_last_loses_no_argument(qwen, strict):
    parameters = {"type": "object", "properties": dict.fromkeys("abcdefgh", NUMBER), "required": ["a", "b"]}
    tools = [
        {"name": name, "parameters": parameters, "strict": strict} for name in [*map(str, range(299)), "f"]
    ]
    chat = ChatInputs([{"role": "user", "content": "Go."}], tools, {"enable_thinking": False})
    markup = markup_of(ChatPrompt(qwen.tokenizer, chat))
    assert allows(markup, qwen.call([(name, 1) for name in "hgafedbc"]))
    assert not allows(markup, qwen.call([("a", 1), ("b", "text")]))


def array_of(items):
    return {"type": "array", "items": items}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (array_of(NUMBER) | {"uniqueItems": True}, [1, 2], ["x"]),
        (array_of({"oneOf": [NUMBER, {"type": "number"}]}), [1.5], ["x"]),
        (array_of({"type": "string", "pattern": r"\bx\b", "maxLength": 3}), ["x"], ["x is long"]),
        (array_of({"type": "string", "pattern": "^[ab]*a[ab]{16}$"}), ["a" * 17], [1]),
        (array_of(NUMBER | {"not": {"const": 1}, "if": {}}), [2], ["x"]),
        ({"type": "object", "minProperties": 3, "additionalProperties": NUMBER}, {"a": 1}, {"a": "x"}),
        ({"type": "object", "patternProperties": {r"\bx": NUMBER}}, {"x": 1}, []),
    ],
    ids=["uniqueItems", "oneOf", "word boundary", "many states", "not", "minProperties", "patternProperties"],
)
def test_a_keyword_that_cannot_be_enforced_is_relaxed_unless_the_tool_is_strict(qwen, schema, valid, invalid):
    markup = markup_of(qwen.prompt({"a": schema}, "a", must_call=True))
    assert allows(markup, qwen.call([("a", valid)]))
    assert not allows(markup, qwen.call([("a", invalid)]))
    with pytest.raises(ToolError, match="the parameters of f"):
        markup_of(qwen.prompt({"a": schema}, "a", strict=True))


@pytest.mark.parametrize("must_call", [False, True])
def test_a_call_may_follow_reasoning_that_mentions_one(qwen, must_call):
    prompt = qwen.prompt({"a": NUMBER}, thinking=True, must_call=must_call)
    thought = f"It opens with <tool_call>, as in {qwen.call([('a', 1)])} but with 2."
    reply = f"{qwen.opening}{thought}\n</think>\n\n{qwen.call([('a', 2)])}"
    assert allows(markup_of(prompt), reply)
    assert not allows(markup_of(prompt), reply.replace("2", "two"))
    for found in read(prompt, [reply]), read(prompt, list(reply)):
        assert json.loads(found.pop("Arguments")) == {"a": 2}
        assert found == {"reasoning_content": thought, "Call": "f"}


@pytest.mark.parametrize("options", [{}, {"json_schema": {"const": 7}}], ids=["free", "schema"])
def test_with_no_tools_a_tag_does_not_end_the_reasoning(qwen, options):
    prompt = ChatPrompt(qwen.tokenizer, ChatInputs([{"role": "user", "content": "Go."}]))
    reply, markup = f"{qwen.opening}Is it <tool_call>? Yes.\n</think>\n\n7", markup_of(prompt, **options)
    assert read(prompt, list(reply)) == {"reasoning_content": "Is it <tool_call>? Yes.", "content": "7"}
    assert "<tool_call>" not in markup.reasoning_ends  # Stop strings and the budget go by these.
    assert not options or allows(markup, reply)


@pytest.mark.parametrize("qwen", ["tagged"], indirect=True)
def test_a_call_that_ends_the_reasoning_counts_only_if_it_keeps_a_strict_schema(qwen):
    prompt = qwen.prompt({"a": NUMBER | {"maximum": 5}}, "a", strict=True, thinking=True)
    valid, invalid = (f"Is it <tool_call>? {qwen.call([('a', value)])}" for value in (5, 6))
    expected = {"reasoning_content": "Is it <tool_call>?", "Call": "f", "Arguments": '{"a":5}'}
    assert read(prompt, [valid]) == read(prompt, list(valid)) == expected
    assert read(prompt, [invalid]) == read(prompt, list(invalid)) == {"reasoning_content": invalid}
