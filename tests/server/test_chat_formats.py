"""Chats whose format needs more than parsing: control tokens, slips of the model, and limited templates."""

import json
import sys
import traceback

import gguf
import pytest

from tests.server import models
from tests.server.servers import Steered, threaded, wait_until
from tests.support.llama_source import LLAMA_SOURCE
from tests.support.tokenizer import BOS, CHATML, EOS

CHAT = "/v1/chat/completions"
PARAMETERS = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}
GO = {"role": "user", "content": "Go."}
ASK = {"messages": [GO], "tools": [TOOL], "seed": 1}
FUNCTION = "<function=f>\n<parameter=a>\n1\n</parameter>\n</function>"


def bundled(name):
    file = LLAMA_SOURCE / "models" / "templates" / f"{name}.jinja"
    return file.read_text() if file.exists() else pytest.skip("needs the pinned llama.cpp source")


def answer(client, **fields):
    """The reasoning, the content and the calls, which a stream must give too."""
    message = client.post(CHAT, **ASK | fields)["choices"][0]["message"]
    calls = [call["function"] for call in message.get("tool_calls", [])]
    texts = [message.get(field) or "" for field in ("reasoning_content", "content")]

    deltas = [event["choices"][0]["delta"] for event in client.events(CHAT, **ASK | fields)]
    pieces = [call["function"] for delta in deltas for call in delta.get("tool_calls", [])]
    assert [
        "".join(delta.get(field, "") for delta in deltas) for field in ("reasoning_content", "content")
    ] == texts
    assert "".join(piece["arguments"] for piece in pieces) == "".join(call["arguments"] for call in calls)
    return *texts, [(call["name"], json.loads(call["arguments"])) for call in calls]


@pytest.mark.parametrize(
    ("script", "reasoning", "content", "arguments"),
    [
        (
            "</think><tool_call>\n<function=f>\n<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n</function>\n</tool_call>",
            "",
            "",
            {"a": "1", "b": "2"},
        ),
        (f"Hm.<tool_call>\n{FUNCTION}\n</tool_call>", "Hm.", "", {"a": "1"}),
        (f"Hm.<tool_call>\n{FUNCTION}\n</tool_call></think>", "Hm.", "", {"a": "1"}),
        (f"</think>{FUNCTION}\n</tool_call>", "", "", {"a": "1"}),
        (
            "Try <function=f> now.</think>No <function=g> here <",
            "Try <function=f> now.",
            "No <function=g> here <",
            None,
        ),
        (
            "</think><tool_call>\n"
            + FUNCTION.replace("1", "<function=f>\n<parameter=c>\n</tool_call>")
            + "\n</tool_call>",
            "",
            "",
            {"a": "<function=f>\n<parameter=c>\n</tool_call>"},
        ),
    ],
    ids=[
        "no </parameter>",
        "in the reasoning",
        "then </think>",
        "no <tool_call>",
        "no call",
        "tags in a value",
    ],
)
def test_qwens_slips(files, script, reasoning, content, arguments):
    with threaded(Steered(files["tagged"], n_ctx=1024)) as client:
        client.generator.script = script
        assert answer(client) == (reasoning, content, [("f", arguments)] if arguments else [])


@pytest.mark.parametrize(
    ("template", "tags", "script"),
    [
        (
            "openai-gpt-oss-120b",
            ["<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"],
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.f<|message|>{"a": "1"}',
        ),
        (
            "google-gemma-4-31B-it",
            ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"],
            '<|channel>thought\nHm.<channel|><|tool_call>call:f{a:<|"|>1<|"|>}<tool_call|>',
        ),
        (
            "GLM-4.6",
            ["<think>", "</think>", "<tool_call>", "<arg_key>"],
            "\n<think>Hm.</think>\n<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
        ),
    ],
    ids=["gpt-oss", "Gemma 4", "GLM"],
)
def test_markup_of_control_tokens(tmp_path, template, tags, script):
    """The model is led through the script token by token, so that it passes the format's own grammar."""
    file = models.target(tmp_path / "target.gguf", tags=tags, kind=gguf.TokenType.CONTROL)
    with threaded(Steered(file, n_ctx=4096, chat_template=bundled(template))) as client:
        generator, ids = client.generator, range(BOS - len(tags), BOS)
        generator.script = script
        fields = {"enable_thinking": True, "logit_bias": [[token, 100] for token in ids]}
        assert answer(client, **fields) == ("Hm.", "", [("f", {"a": "1"})])

        generator.script, markup = None, generator.requests[-1][1]["markup"]
        for token in [*generator.tokenize(script), EOS]:
            output = generator.generate([1], markup=markup, logit_bias={token: 1000}, max_tokens=1)
            assert output.tokens == [token], markup.lead_in
            markup.lead_in += generator.detokenize([token])


# It shows tools, but does not say in a way that can be parsed how they are called.
VAGUE = (
    "{% if tools %}{{ tools | tojson }} Call with <tool_call>name\n<arg_key>key</arg_key>{% endif %}" + CHATML
)


@pytest.mark.parametrize("template", [CHATML, VAGUE], ids=["none", "vague"])
def test_a_template_without_calls_gets_generic_ones(files, template):
    with threaded(Steered(files["plain"], n_ctx=1024, chat_template=template)) as client:
        call = '<tool_call>\n{"name": "f", "arguments": {"a": "1"}}\n</tool_call>'
        client.generator.script = f"Wait.\n{call}\n{call}"
        assert answer(client) == ("", "Wait.", [("f", {"a": "1"})] * 2)
        prompt = client.generator.requests[-1][0]
        assert json.dumps(PARAMETERS) in prompt and '{"name": "NAME"' in prompt and "arg_key" not in prompt

        client.generator.script = "Done."
        past = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": "1"}'}}]}
        assert answer(client, messages=[GO, past, {"role": "tool", "content": "ok"}]) == ("", "Done.", [])
        turns = f"{call}<|im_end|>\n<|im_start|>user\n<tool_response>\nok\n</tool_response><|im_end|>"
        assert turns in client.generator.requests[-1][0]

        client.generator.script = None
        named = {"type": "function", "function": {"name": "f"}}
        _, content, [(name, arguments)] = answer(client, tool_choice=named, logit_bias=[['"', 9], ["}", 9]])
        assert (content, name) == ("", "f") and isinstance(arguments, dict)


def test_a_late_system_message_goes_where_the_template_allows(files):
    strict = (
        "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('no') }}{% endfor %}" + CHATML
    )
    system = [{"role": "system", "content": text} for text in "ABC"]
    messages = [*system[:2], GO, {"role": "assistant", "content": "Yes."}, system[2], GO]
    turns = {
        strict: ["system\nA\n\nB", "user\nGo.", "assistant\nYes.", "user\nC\n\nGo."],
        CHATML: [f"{message['role']}\n{message['content']}" for message in messages],
    }
    for template, expected in turns.items():
        with threaded(Steered(files["plain"], n_ctx=256, chat_template=template)) as client:
            prompt = client.post("/apply-template", messages=messages)["prompt"]
        assert (
            prompt
            == "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in expected) + "<|im_start|>assistant\n"
        )


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('only on Sundays') }}", "only on Sundays"),
        ("{% if %}", "does not compile"),
    ],
)
def test_a_template_that_fails_leaves_the_other_routes(tmp_path, template, words):
    file = models.target(tmp_path / "target.gguf", **{"tokenizer.chat_template": template})
    with threaded(Steered(file, n_ctx=256)) as client:
        status, refusal = client.call(CHAT, ASK)
        assert status == 400 and words in refusal["error"]["message"]
        client.post("/completion", prompt="a", n_predict=1)
        assert client.call("/props")[0] == 200


def test_a_hang_up_ends_the_rendering_and_no_other_request_waits(files):
    """Each slow chat would take days, and the server could not stop while one runs."""
    loops = "{% for a in range(size or 0) %}" * 3 + "{% endfor %}" * 3
    slow = {"messages": [GO], "chat_template_kwargs": {"size": 10_000}}
    with threaded(Steered(files["plain"], n_ctx=256, chat_template=loops + CHATML)) as client:
        # They are more than the threads that Python's default pool has on a small machine.
        connections = [client.send(path, slow) for path in (CHAT, "/apply-template") * 4]
        try:
            wait_until(lambda: renderings() == len(connections))
            client.post(CHAT, messages=[GO], max_tokens=1)
            client.post("/completion", prompt="a", n_predict=1)
        finally:
            for connection in connections:
                connection.close()
        wait_until(lambda: renderings() == 0)


def renderings():
    """How many threads are in the renderer."""
    frames = sys._current_frames().values()
    return sum(
        any(frame.f_code.co_name == "render" for frame, _ in traceback.walk_stack(top)) for top in frames
    )


def test_a_files_template_for_tools(tmp_path):
    file = models.target(
        tmp_path / "target.gguf", **{"tokenizer.chat_template.tool_use": models.TEMPLATES["json"]}
    )
    with threaded(Steered(file, n_ctx=256)) as client:
        file.unlink()  # A loaded file may go.
        assert "Call with" in client.post("/apply-template", **ASK)["prompt"]
        assert client.post("/apply-template", messages=[GO])["prompt"].startswith("<|im_start|>user")


def test_a_long_reply_is_parsed_in_linear_time():
    from pydflash.generation.chat.reader import Reader

    def parse(reply, partial):
        lengths.append(len(reply))
        return {"content": reply}

    lengths = []
    reader = Reader(parse)
    pieces = [part.text for step in range(200_000) for part in reader.feed("a", step == 199_999)]
    assert "".join(pieces) == "a" * 200_000
    assert sum(lengths) < 1100 * 200_000
