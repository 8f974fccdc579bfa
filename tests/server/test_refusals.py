"""A bad request gets a 4xx that names the cause, in OpenAI's shape."""

import pytest

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
GOOD = {
    CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
    TEXT: {"prompt": "a", "max_tokens": 2},
    "/completion": {"prompt": "a", "max_tokens": 2},
    "/tokenize": {},
    "/detokenize": {},
}


def refusal(server, path, body, status=400):
    found, answer = server.call(path, body)
    assert found == status, answer
    assert answer["error"].keys() == {"message", "type", "param", "code"}
    return answer["error"]["message"]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, {"messages": None}, "messages: field required"),
        (CHAT, {"messages": []}, "messages: list should have at least 1"),
        (CHAT, {"messages": ["a"]}, "messages[0]: expected an object"),
        (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "no content"),
        (CHAT, {"messages": [{"role": "user", "content": 3}]}, "messages[0].content: expected a string"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (CHAT, {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "function_call"),
        (CHAT, {"continue_final_message": True}, "the last message must be the assistant's"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (CHAT, {"tool_choice": "required"}, "tool_choice: it asks for a function"),
        (CHAT, {"tool_choice": "sometimes"}, "tool_choice: expected"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions: it is not supported"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs: it needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 1000}, "logprobs"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "it cannot set messages"),
        (CHAT, {"chat_template_kwargs": nested(700)}, "nests too deeply"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs json_schema.schema"),
        (CHAT, {"response_format": {"type": "json_object"}, "grammar": "x"}, "only one of"),
        (TEXT, {"max_tokens": 1.5}, "max_tokens: input should be a valid integer"),
        (TEXT, {"n_indent": -1}, "n_indent"),
        (TEXT, {"temperature": "hot"}, "temperature: input should be a valid number"),
        (TEXT, {"top_p": 2}, "top_p"),
        (TEXT, {"max_tokens": -5}, "max_tokens"),
        (TEXT, {"max_tokens": 10**30}, "max_tokens"),
        (TEXT, {"seed": 10**30}, "seed"),
        (TEXT, {"stop": [1]}, "stop: expected a string or a list"),
        (TEXT, {"stop": ["a"] * 257}, "at most 256 strings"),
        (TEXT, {"stream": "yes"}, "stream"),
        (TEXT, {"n": 0}, "n: input should be greater"),
        (TEXT, {"n": 10**9}, "at most 132 fit"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"echo": True, "logprobs": 100, "prompt": [[5] * 2000] * 6}, "may have 10381 tokens in all"),
        (TEXT, {"prompt": ""}, "the prompt is empty"),
        (TEXT, {"prompt": []}, "the prompt is empty"),
        (TEXT, {"prompt": ["a", ""]}, "the prompt is empty"),
        (TEXT, {"prompt": [10**6]}, "1000000"),
        (TEXT, {"prompt": [1, [2]]}, "both token ids and lists"),
        (TEXT, {"prompt": {"a": 1}}, "prompt: expected a string"),
        (TEXT, {"logit_bias": {"99999": 1}}, "logit_bias"),
        (TEXT, {"logit_bias": [[1]]}, "logit_bias: expected a map"),
        (TEXT, {"speculation": "fast"}, "speculation"),
        (TEXT, {"tree_budget": 1000}, "tree_budget"),
        ("/completion", {"prompt": [-1]}, "-1"),
        ("/completion", {"grammar": "root ::= ("}, "GBNF"),
        ("/completion", {"json_schema": {"type": "colour"}}, "json_schema"),
        ("/completion", {"mirostat": 3}, "mirostat must be from 0 to 2"),
        ("/completion", {"top_a": 0.8}, "top_a: it is not supported"),
        ("/completion", {"samplers": 3}, "samplers"),
        ("/completion", {"lora": [{"id": 0, "scale": 1}]}, "lora"),
        ("/tokenize", {"content": 5}, "content: "),
        ("/detokenize", {"tokens": [10**6]}, "1000000"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_fields(server, path, fields, words):
    assert words in refusal(server, path, GOOD[path] | fields)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not JSON"),
        (b'{"prompt": "a"', "not JSON"),
        (b'{"prompt": "\xff"}', "not JSON"),
        (b'{"prompt": "a", "top_p": NaN}', "NaN"),
        (b"[" * 100_000, "nests too deeply"),
        (b"[]", "expected an object"),
    ],
    ids=range(6),
)
def test_bad_bodies(server, body, words):
    assert words in refusal(server, TEXT, body)


@pytest.mark.parametrize("path", [CHAT, TEXT, "/completion"])
def test_every_field_is_refused_for_a_wrong_type(server, path):
    from pydflash.server.chat_request import ChatRequest
    from pydflash.server.completions import CompletionBody, LlamaBody

    body = {CHAT: ChatRequest, TEXT: CompletionBody}.get(path, LlamaBody)
    for field in body.model_fields:
        assert field in refusal(server, path, GOOD[path] | {field: [[[]]]})


def test_a_wrong_method(server):
    assert refusal(server, CHAT, None, 405) == f"there is no route GET {CHAT}"


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit(server, chunked):
    body = b" " * (9 << 20)
    assert "larger than 8388608 bytes" in refusal(server, TEXT, iter([body]) if chunked else body, 413)


def test_a_body_is_refused_before_it_comes(server):
    status, _ = server.call(TEXT, b"", {"Content-Length": str(1 << 40)})
    assert status == 413


def test_web_pages_are_refused(server):
    status, answer = server.call(TEXT, GOOD[TEXT], {"Origin": "https://page.example"})
    assert (status, answer["error"]["type"]) == (403, "permission_error")
