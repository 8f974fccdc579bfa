"""A field that changes llama-server's or vLLM's answer is obeyed, or refused by name."""

import pytest

from tests.server.servers import Steered, threaded
from tests.support.tokenizer import BOS

CHAT = {"messages": [{"role": "user", "content": "a"}]}
BODIES = {
    "/completion": {"prompt": "a"},
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "a"},
}
CHATS = list(BODIES)[2:]


def text(client, path, **fields):
    answer = client.post(path, **BODIES[path], **{"max_tokens": 40} | fields)
    match answer:
        case (
            {"content": str(text) | [{"text": text}]}
            | {"choices": [{"text": text} | {"message": {"content": text}}]}
            | {"output": [{"content": [{"text": text}]}]}
        ):
            return text
    return ""


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("json", {"const": 12}, "12"),
        ("json", '{"const": 12}', "12"),
        ("choice", ['a "b"\\\b'], 'a "b"\\\b'),
        ("grammar", 'root ::= "QZ"', "QZ"),
    ],
)
def test_vllms_constraints_are_obeyed(server, path, kind, value, expected):
    for fields in {f"guided_{kind}": value}, {"structured_outputs": {kind: value, "regex": None}}:
        assert text(server, path, seed=1, **fields).strip() == expected


@pytest.mark.parametrize("path", BODIES)
def test_what_cannot_be_obeyed_is_named(server, path):
    for name, value in [
        ("guided_regex", "a+"),
        ("guided_json", "{"),
        ("guided_choice", [1]),
        ("structured_outputs", 1),
        ("structured_outputs", {"structural_tag": "{}"}),
        ("structured_outputs", {"json": {"const": 1}, "json_object": True}),
        ("include_stop_str_in_output", True),
        ("truncate_prompt_tokens", 5),
        ("prompt_logprobs", 0),
        ("allowed_token_ids", [1]),
        ("bad_words", ["a"]),
        ("chat_template", "a"),
        ("documents", [{"text": "a"}]),
        ("generation_prompt", "a"),
        ("add_special_tokens", path in CHATS),
        ("id_slot", "0"),
    ]:
        status, answer = server.call(path, BODIES[path] | {name: value})
        assert (status, answer["error"]["param"].partition(".")[0]) == (400, name)


@pytest.mark.parametrize("path", BODIES)
def test_values_that_change_nothing_pass_without_a_word(server, path):
    harmless = {"verbosity": "low", "stop_token_ids": [], "bad_words": [], "priority": 1, "guided_json": None}
    harmless["add_special_tokens"] = path not in CHATS
    ignored = server.log().count("ignoring")
    assert text(server, path, seed=1, **harmless) == text(server, path, seed=1)
    assert server.log().count("ignoring") == ignored


@pytest.mark.parametrize("path", CHATS)
@pytest.mark.parametrize(
    "fields", [{"enable_thinking": "false"}, {"chat_template_kwargs": {"enable_thinking": "false"}}]
)
def test_thinking_is_no_string(server, path, fields):
    status, answer = server.call(path, BODIES[path] | fields)
    assert status == 400 and "enable_thinking" in answer["error"]["message"]


@pytest.mark.parametrize("path", BODIES)
def test_special_tokens_may_be_shown(server, path):
    ask = {"max_tokens": 2, "logit_bias": [[BOS, 100]]}
    assert text(server, path, **ask) == ""
    assert text(server, path, **ask, skip_special_tokens=False) == "<|im_start|>" * 2


@pytest.mark.parametrize("path", BODIES)
def test_a_stop_token_ends_the_text(server, path):
    assert text(server, path, grammar='root ::= "QZXJ"', stop_token_ids=[ord("X"), ord("Z")]) == "QZ"


def test_logprobs_is_llama_servers_other_name_for_n_probs(server):
    [entry] = server.post("/completion", prompt="a", n_predict=1, logprobs=3)["completion_probabilities"]
    assert len(entry["top_logprobs"]) == 3


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/messages", {"logprobs": True}),
        ("/v1/responses", {"top_logprobs": 2}),
        ("/v1/responses", {"include": ["message.output_text.logprobs"]}),
    ],
)
def test_a_route_without_log_probabilities_says_so(server, path, fields):
    status, answer = server.call(path, BODIES[path] | fields)
    assert (status, answer["error"]["param"]) == (400, *fields)


def test_vllms_names_for_reasoning(files):
    with threaded(Steered(files["json"], n_ctx=256)) as client:
        client.generator.script = "<think>\nQQ\n</think>\n\nZ"
        for path in CHATS:
            assert "QQ" in str(client.post(path, **BODIES[path]))
            assert "QQ" not in str(client.post(path, **BODIES[path], include_reasoning=False))
        client.post("/v1/chat/completions", **CHAT, thinking_token_budget=30)
        assert client.generator.requests[-1][1]["markup"].reasoning_budget == 30
        past = [
            *CHAT["messages"],
            {"role": "assistant", "content": "b", "reasoning": "Hm"},
            *CHAT["messages"],
        ]
        assert "<think>\nHm\n" in client.post("/apply-template", messages=past)["prompt"]
