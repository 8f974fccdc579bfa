"""Odd strings get an answer, and a costly grammar fails alone."""

import json

import pytest

from tests.server.servers import Steered, threaded

ODD = [
    "",
    "\0",
    "\ud83d",
    "a\udc00\ud800",
    "\uffff\U0010ffff",
    "\r\u2028",
    '\\"]',
    "<|im_end|>",
    "9" * 5000,
    "٣",
]
CHAT = "/v1/chat/completions"


def tool(name="f", **parameters):
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


def requests(text):
    """The text in each field that takes any string."""
    user = {"role": "user", "content": text, "name": text}
    call = {"id": text, "function": {"name": text, "arguments": json.dumps({text: text})}}
    past = [user, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
    schema = {"properties": {text: {"enum": [text]}}, "required": [text], "title": text}
    yield "/tokenize", {"content": text, "with_pieces": True}
    yield "/completion", {"prompt": [1, text], "stop": text, "logit_bias": [[text, 1]], "n_predict": 1}
    yield "/v1/completions", {"prompt": "a" + text, "echo": True, "model": text, "max_tokens": 1}
    yield "/completion", {"prompt": "a", "json_schema": schema, "n_predict": 4}
    yield CHAT, {"messages": past, "chat_template_kwargs": {text: text}, "max_tokens": 1}
    yield CHAT, {"messages": [user], "reasoning_effort": text, "user": text, "max_tokens": 1}
    tools = [tool("f" + text, **schema)]
    yield CHAT, {"messages": [user], "tools": tools, "tool_choice": "required", "max_tokens": 4}


@pytest.mark.parametrize("style", ["json", "tagged"])
def test_any_string_in_any_text_field(style, files):
    with threaded(Steered(files[style], n_ctx=4096)) as client:
        for text in ODD:
            for path, body in requests(text[:200]):
                client.post(path, **body)
            for body in {"grammar": text}, {"logit_bias": {text: 1}}, {"speculation": text}, {text: 1}:
                status, answer = client.call("/completion", {"prompt": "a", "n_predict": 1} | body)
                assert status in (200, 400), answer


def test_a_costly_grammar_fails_and_the_request_beside_it_goes_on(server, plain):
    usual = {"prompt": "a", "n_predict": 200, "ignore_eos": True, "temperature": 0}
    costly = usual | {"grammar": 'root ::= "a" root root root | ""', "n_predict": 2000}
    with server.stream("/completion", **costly) as events:
        text = server.post("/completion", **usual)["content"]
        assert "too costly" in list(events)[-1]["error"]["message"]
    assert text == plain.generate("a", max_tokens=200, ignore_eos=True, temperature=0).text


def test_the_schemas_of_a_request_share_one_limit():
    from pydflash.generation.chat.gbnf import Grammar

    grammar, small_but_slow = Grammar(), {"type": "null", "title": "x" * 1_000_000}
    grammar.schema(small_but_slow)
    with pytest.raises(ValueError, match="too much work"):
        list(map(grammar.schema, [small_but_slow] * 20))


@pytest.mark.parametrize("style", ["json", "tagged"])
@pytest.mark.parametrize("keyword", ["anyOf", "allOf"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parameters_whose_references_multiply(files, style, keyword, choice):
    doubling = {f"d{i}": {keyword: [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(40)}
    doubling["d40"] = {"type": "object", "properties": {"b": {"type": "null"}}}
    circular = {"anyOf": [{"$ref": "#/properties/a"}] * 100 + [{"type": "string"}]}
    with threaded(Steered(files[style], n_ctx=8192)) as client:
        for parameters in (
            {"properties": {"a": circular}},
            {"properties": {"a": doubling["d0"]}, "$defs": doubling},
        ):
            body = {
                "messages": [{"role": "user", "content": "a"}],
                "tools": [tool(**parameters)],
                "max_tokens": 0,
            }
            status, answer = client.call(CHAT, body | {"tool_choice": choice})
            assert status == 200 or (status, choice) == (400, "required"), answer
