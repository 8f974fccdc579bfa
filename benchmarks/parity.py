"""Give the same requests to llama-server and to `pydflash serve`, and list where statuses and fields differ.

Build llama-server from the pin. With --templates, compare each chat template's prompts instead.
The requests force no setting, so the defaults are compared too.
"""

import argparse
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from pydflash import formats

Json = dict[str, Any]
Call = Callable[[str, Json | None], tuple[int, list[Any]]]

ASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Will it rain in Oslo?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Looks outside.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Oslo"}'},
}
TURNS = [*ASK, {"role": "assistant", "content": "No."}, {"role": "user", "content": "Snow?"}]
LOOP = [
    *ASK,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "name": "weather", "content": "Sunshine."},
]
THOUGHT = {"reasoning_content": "Clouds mean rain."}
BEGUN = {"role": "assistant", "content": "It will"}


def in_parts(messages: list[Json]) -> list[Json]:
    def parts(text: str) -> list[Json]:
        return [{"type": "text", "text": text}, {"type": "text", "text": "And more."}]

    return [one | {"content": parts(one["content"])} if one["content"] else one for one in messages]


CONVERSATIONS: dict[str, Json] = {
    "a question": {"messages": ASK[1:]},
    "a system message": {"messages": ASK},
    "a developer's message": {"messages": [ASK[0] | {"role": "developer"}, ASK[1]]},
    "two turns": {"messages": TURNS},
    "a late system message": {"messages": [*TURNS[:3], {"role": "system", "content": "Be kind."}, TURNS[3]]},
    "a question in parts": {"messages": in_parts(ASK[1:])},
    "two turns in parts": {"messages": in_parts(TURNS)},
    "tools": {"messages": ASK, "tools": TOOLS},
    "a tool with no parameters": {
        "messages": ASK,
        "tools": [{"type": "function", "function": {"name": "now"}}],
    },
    "a required call": {"messages": ASK, "tools": TOOLS, "tool_choice": "required"},
    "a past call": {"messages": LOOP, "tools": TOOLS},
    "a past call in parts": {"messages": in_parts(LOOP), "tools": TOOLS},
    "a past call with reasoning": {"messages": [*ASK, LOOP[2] | THOUGHT, LOOP[3]], "tools": TOOLS},
    "past reasoning": {"messages": [*ASK, TURNS[2] | THOUGHT, TURNS[3]]},
    "no reasoning effort": {"messages": ASK, "reasoning_effort": "none"},
    "a low reasoning effort": {"messages": ASK, "reasoning_effort": "low"},
    "a JSON schema": {"messages": ASK, "json_schema": PARAMETERS},
    "a last message of the assistant's": {"messages": [*ASK, BEGUN]},
    "a last message in parts": {"messages": [*ASK, *in_parts([BEGUN])]},
    "a last message with reasoning": {"messages": [*ASK, BEGUN | THOUGHT]},
    "a last message of only reasoning": {"messages": [*ASK, BEGUN | THOUGHT | {"content": ""}]},
}

TEXT = {"prompt": "def add(a, b):", "max_tokens": 4, "temperature": 0}
CHAT = {"messages": ASK, "max_tokens": 4, "temperature": 0}
MESSAGES = {"messages": ASK[1:], "max_tokens": 200, "temperature": 0}
RESPONSES = {"input": "Say hello.", "max_output_tokens": 200, "temperature": 0}
STREAM = {"stream": True}
REQUESTS: list[tuple[str, Json | None]] = [
    *(
        (path, None)
        for path in ["/health", "/v1/health", "/models", "/v1/models", "/props", "/lora-adapters"]
    ),
    ("/slots", None),
    ("/tokenize", {"content": "Hello", "with_pieces": True}),
    ("/tokenize", {}),
    ("/detokenize", {"tokens": [100, 101]}),
    ("/detokenize", {}),
    ("/apply-template", CHAT),
    ("/completion", TEXT),
    ("/completions", TEXT | STREAM),
    ("/completion", TEXT | {"n_probs": 2, "return_tokens": True, "unheard_of": 1}),
    ("/completion", TEXT | {"n_probs": 2, "post_sampling_probs": True}),
    ("/completion", TEXT | STREAM | {"timings_per_token": True, "return_progress": True}),
    (
        "/completion",
        TEXT
        | {
            "grammar": 'root ::= "x y"',
            "grammar_lazy": True,
            "grammar_triggers": [{"type": 1, "value": "x y"}],
        },
    ),
    ("/completion", TEXT | {"top_p": 2}),
    ("/completion", TEXT | {"grammar": "root ::=" + " ("}),
    ("/completion", {"prompt": "a b " * 2000}),
    ("/completion", {}),
    ("/infill", {"input_prefix": "a", "input_suffix": "b", "n_predict": 4}),
    ("/v1/completions", TEXT),
    ("/v1/completions", TEXT | STREAM),
    ("/v1/completions", TEXT | {"logprobs": 2}),
    ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 2}),
    ("/chat/completions", CHAT | STREAM | {"stream_options": {"include_usage": True}}),
    ("/v1/chat/completions", CHAT | {"response_format": {"type": "json_object"}}),
    ("/v1/chat/completions", CHAT | {"tools": TOOLS}),
    ("/v1/chat/completions", {"messages": "Hello"}),
    ("/v1/chat/completions/input_tokens", CHAT),
    ("/v1/messages", MESSAGES),
    ("/v1/messages", MESSAGES | STREAM),
    ("/v1/messages/count_tokens", MESSAGES),
    ("/v1/responses", RESPONSES),
    ("/responses", RESPONSES | STREAM),
    ("/v1/responses", RESPONSES | {"previous_response_id": "resp_1"}),
    ("/v1/responses/input_tokens", RESPONSES),
    ("/slots", None),
    ("/no-such-route", None),
]


@contextmanager
def serving(command: list[object]) -> Iterator[Call]:
    """A function that gives a request's status and its JSON: one answer, or a stream's events."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def call(path: str, body: Json | None) -> tuple[int, list[Any]]:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            data = None if body is None else json.dumps(body)
            connection.request(
                "GET" if body is None else "POST", path, data, {"Content-Type": "application/json"}
            )
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, list(map(json.loads, re.findall(r"(?m)^data: (\{.*)", text) or [text]))

    words = list(map(str, [*command, "--host", "127.0.0.1", "--port", port]))
    with subprocess.Popen(words, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError):
                    if call("/health", None)[0] == 200:
                        break
                time.sleep(0.1)
            else:
                raise ChildProcessError(f"{words[0]} ended with status {server.returncode}")
            yield call
        finally:
            server.kill()


def fields(value: object, path: str = "") -> set[str]:
    """The path of every key. An object's `type` is part of the paths below it."""
    if isinstance(value, list):
        return {found for item in value for found in fields(item, path)}
    if not isinstance(value, dict):
        return set()
    path += f"<{value['type']}>" if isinstance(value.get("type"), str) and "message" not in value else ""
    return {
        found for key, part in value.items() for found in {f"{path}.{key}", *fields(part, f"{path}.{key}")}
    }


def compare_routes(theirs: Call, ours: Call) -> None:
    same_status = no_field_lacking = 0
    for path, body in REQUESTS:
        (their_status, their_answer), (status, answer) = theirs(path, body), ours(path, body)
        present = fields(answer)
        untyped = {re.sub(r"<\w+>", "", name) for name in present}  # Only ours has a model's `type`.
        lacking = fields(their_answer) - present - untyped
        outermost = sorted(name for name in lacking if name.rpartition(".")[0] not in lacking)
        same_status += status == their_status
        no_field_lacking += status == their_status and not lacking
        if status != their_status or lacking:
            print(path, "" if body is None else json.dumps(body)[:150])
            print(
                f"    status {status}, not {their_status}"
                if status != their_status
                else f"    lacks {' '.join(outermost)}"
            )
    print(
        f"{len(REQUESTS)} requests: {same_status} have the same status, {no_field_lacking} also every field"
    )


def compare_prompts(name: str, theirs: Call, ours: Call) -> Iterator[str]:
    """The outcome for each conversation. Unless the prompts are the same, it prints how they differ."""
    for kind, body in CONVERSATIONS.items():
        (their_status, [expected]), (status, [answer]) = (
            call("/apply-template", body) for call in (theirs, ours)
        )
        if their_status != 200:
            print(f"{name}, {kind}: llama-server says {expected['error']['message'].splitlines()[-1]}")
            yield "only pydflash renders" if status == 200 else "both refuse"
        elif status != 200:
            print(f"{name}, {kind}: {answer['error']['message']}")
            yield "only llama-server renders"
        elif answer["prompt"] == expected["prompt"]:
            yield "the same prompt"
        else:
            start = max(0, len(os.path.commonprefix([answer["prompt"], expected["prompt"]])) - 20)  # noqa: RUF071
            print(
                f"{name}, {kind}: {answer['prompt'][start:][:80]!r}, not {expected['prompt'][start:][:80]!r}"
            )
            yield "another prompt"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", type=Path, help="the llama-server program")
    parser.add_argument("-m", "--model", help="default: the default target")
    parser.add_argument(
        "--templates", type=Path, metavar="FOLDER", help="such as llama.cpp's models/templates"
    )
    args = parser.parse_args()
    flags = ["-m", formats.resolve_target(args.model), "-c", 1024, "-np", 1, "-t", 1]
    commands = [args.server, *flags], [sys.executable, "-m", "pydflash", "serve", *flags]
    if not args.templates:
        with serving(commands[0]) as theirs, serving(commands[1]) as ours:
            return compare_routes(theirs, ours)

    # Those that are left out are for speech, and llama-server refuses them.
    files = [file for file in sorted(args.templates.glob("*.jinja")) if not file.stem.endswith("-tts")]
    outcomes = Counter[str]()
    for file in files:
        chosen = ["--chat-template-file", file]
        with serving([*commands[0], *chosen]) as theirs, serving([*commands[1], *chosen]) as ours:
            outcomes.update(compare_prompts(file.stem, theirs, ours))
    print(f"{len(files)} templates, {len(CONVERSATIONS)} conversations each:")
    for outcome, count in outcomes.most_common():
        print(f"{count:6} {outcome}")


if __name__ == "__main__":
    main()
