"""Tools that are no plain functions, and the histories that agents send."""

import json

import pytest

from tests.server.api_types import anthropic, check, openai, response, samples
from tests.server.servers import Steered, threaded

ASK = {"role": "user", "content": "Go"}
READ = {"type": "function", "name": "read", "description": "Reads.", "parameters": {"type": "object"}}
PATCH = {"type": "custom", "name": "patch", "description": "Edits."}
FILES = {"type": "namespace", "name": "mcp__files__", "description": "Local files.", "tools": [READ]}
SEARCH = {"type": "tool_search", "execution": "client"}
TEXT = '*** Begin\n-"é"\\\n+😀'
UPDATE = {"type": "update_file", "path": "a", "diff": "@@"}

both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def running(files):
    with threaded(Steered(files["json"], n_ctx=2048)) as client:
        yield client


@pytest.fixture
def api(running):
    running.generator.script = "Done."
    return running


def call(name, arguments):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


def prompt(api):
    return api.generator.requests[-1][0]


def offered(api):
    """The functions in the last prompt, by name."""
    listed = (
        prompt(api).partition("\nCall with")[0].rpartition("system\n")[2]
        if "Call with" in prompt(api)
        else "[]"
    )
    return {tool["function"]["name"]: tool["function"] for tool in json.loads(listed)}


@both_ways
@pytest.mark.parametrize(
    ("tool", "name", "arguments", "item", "result", "shown"),
    [
        (
            FILES,
            "mcp__files__read",
            {"a": 1},
            {"type": "function_call", "name": "read", "namespace": "mcp__files__", "arguments": '{"a": 1}'},
            {"type": "function_call_output", "output": "RESULT"},
            "Local files.\n\nReads.",
        ),
        (
            FILES | {"name": "files", "tools": [PATCH]},
            "files__patch",
            {"input": TEXT},
            {"type": "custom_tool_call", "name": "patch", "namespace": "files", "input": TEXT},
            {"type": "custom_tool_call_output", "output": [{"type": "input_text", "text": "RESULT"}]},
            "Edits.",
        ),
        (
            PATCH | {"format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}},
            "patch",
            {"input": TEXT},
            {"type": "custom_tool_call", "name": "patch", "input": TEXT},
            {"type": "custom_tool_call_output", "output": "RESULT"},
            "start: /.+/",
        ),
        (
            {"type": "local_shell"},
            "local_shell",
            {"command": ["ls"]},
            {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
            {"type": "local_shell_call_output", "output": "RESULT"},
            "Runs",
        ),
        (
            {
                "type": "shell",
                "environment": {
                    "type": "local",
                    "skills": [{"name": "a", "description": "B.", "path": "/c"}],
                },
            },
            "shell",
            {"commands": ["ls"]},
            {"type": "shell_call", "action": {"commands": ["ls"]}},
            {"type": "shell_call_output", "output": [{"stdout": "RESULT", "stderr": "", "outcome": {}}]},
            "/c: B.",
        ),
        (
            {"type": "apply_patch"},
            "apply_patch",
            UPDATE,
            {"type": "apply_patch_call", "operation": UPDATE},
            {"type": "apply_patch_call_output", "status": "failed", "output": "RESULT"},
            "diff",
        ),
        (
            SEARCH | {"description": "Seeks."},
            "tool_search",
            {"query": "a"},
            {"type": "tool_search_call", "arguments": {"query": "a"}, "execution": "client"},
            {"type": "tool_search_output", "execution": "client", "tools": [READ | {"name": "RESULT"}]},
            "Seeks.",
        ),
    ],
    ids=[
        "namespace",
        "custom in a namespace",
        "custom",
        "local_shell",
        "shell",
        "apply_patch",
        "tool_search",
    ],
)
def test_a_tool_is_shown_called_in_its_own_form_and_answered(
    api, stream, tool, name, arguments, item, result, shown
):
    api.generator.script = call(name, arguments)
    [made] = response(api, stream, input=[ASK], tools=[tool])["output"]
    assert made.items() >= (item | {"status": "completed"}).items()
    assert shown in offered(api)[name]["description"]

    api.generator.script = "Done."
    response(api, stream, input=[ASK, made, result | {"call_id": made["call_id"]}], tools=[tool])
    assert "RESULT" in prompt(api).partition(f"{call(name, arguments)}<|im_end|>\n<|im_start|>tool\n")[2]


@both_ways
@pytest.mark.parametrize(
    ("tool", "kind"), [(PATCH, "custom_tool_call"), ({"type": "shell"}, "function_call")]
)
def test_a_call_that_is_cut_short_is_incomplete(api, stream, tool, kind):
    api.generator.script = call(tool.get("name", "shell"), {"input": "Q" * 99})
    [made] = response(api, stream, input="a", tools=[tool], max_output_tokens=80)["output"]
    assert (made["type"], made["status"]) == (kind, "incomplete")
    assert made.get("input", made.get("arguments")).endswith("QQ")


def test_a_custom_tools_input_is_streamed(api):
    api.generator.script = call("patch", {"input": "QZX"})
    events = api.events("/v1/responses", input="a", tools=[PATCH])
    assert [event["delta"] for event in events if "delta" in event] == ["Q", "Z", "X"]


def test_a_forced_call_keeps_to_its_tools_form(api):
    api.generator.script = None
    fields = {
        "input": "a",
        "reasoning": {"effort": "none"},
        "seed": 1,
        "logit_bias": {'"': 20, "]": 20, "}": 20},
    }
    digits = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "Q[0-9]{3}"}}
    fields["tools"] = [READ, digits, {"type": "apply_patch"}]
    [made] = response(api, False, tool_choice={"type": "custom", "name": "patch"}, **fields)["output"]
    assert made["input"][0] == "Q" and made["input"][1:].isdigit() and len(made["input"]) == 4
    [made] = response(api, False, tool_choice={"type": "apply_patch"}, **fields)["output"]
    assert made["type"] == "apply_patch_call"


def update(**tools):
    return {"type": "configuration_update", "tools": tools}


LATER = READ | {"name": "later", "defer_loading": True}
READ_REFERENCE = {"type": "function", "name": "read"}


@pytest.mark.parametrize(
    ("fields", "items", "names"),
    [
        ({"tools": [LATER, {"type": "tool_search"}]}, [], ["later"]),
        ({"tools": [LATER, SEARCH]}, [], ["tool_search"]),
        (
            {"tools": [LATER, SEARCH]},
            [{"type": "tool_search_output", "tools": [LATER]}],
            ["later", "tool_search"],
        ),
        ({"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, [], []),
        ({}, [{"type": "additional_tools", "role": "developer", "tools": [PATCH]}], ["patch"]),
        ({"tools": [READ, FILES]}, [update(remove=[{"type": "namespace", "name": FILES["name"]}])], ["read"]),
        ({"tools": [READ]}, [update(replace=[{"definition": PATCH}])], ["patch"]),
        ({"tools": [READ]}, [update(replace=[]), update(add=[{"reference": READ_REFERENCE}])], ["read"]),
        (
            {
                "tools": [READ, PATCH],
                "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [READ_REFERENCE]},
            },
            [],
            ["read"],
        ),
    ],
)
def test_which_tools_the_model_sees(api, fields, items, names):
    api.post("/v1/responses", input=[ASK, *items], **fields)
    assert list(offered(api)) == names


def test_an_item_changes_the_effort(api):
    api.post("/v1/responses", input=[ASK, {"type": "configuration_update", "reasoning": {"effort": "low"}}])
    assert prompt(api).startswith("Effort: low.")


def test_two_tools_cannot_be_one_function(api):
    status, answer = api.call("/v1/responses", {"input": "a", "tools": [READ, PATCH | {"name": "read"}]})
    assert (status, answer["error"]["param"]) == (400, "tools")


def refused(api, path, bodies):
    """The types whose bodies fail. Each gets an error that names its cause."""
    answers = [(kind, *api.call(path, body | {"max_tokens": 1})) for kind, body in bodies]
    errors = {kind: answer["error"]["message"] for kind, status, answer in answers if status != 200}
    assert all(kind in message or "nothing is stored" in message for kind, message in errors.items()), errors
    return set(errors)


def test_every_item_and_tool_of_the_openai_package(api):
    from openai.types.responses import ResponseInputItemParam, ToolParam

    items = [
        (item.get("type", item.get("role", "reference")), item) for item in samples(ResponseInputItemParam)
    ]
    bodies = [(kind, {"input": [ASK, item, ASK]}) for kind, item in items]
    assert refused(api, "/v1/responses", bodies) == {"reference", "compaction_trigger"}
    bodies = [(tool["type"], {"input": "a", "tools": [tool]}) for tool in samples(ToolParam)]
    assert refused(api, "/v1/responses", bodies) == {"computer", "computer_use_preview", "video_read"}


def test_every_block_and_tool_of_the_anthropic_package(api):
    turns = [
        {"role": "assistant", "content": [block]} for block in samples(anthropic.types.ContentBlockParam)
    ]
    bodies = [(turn["content"][0]["type"], {"messages": [ASK, turn, ASK]}) for turn in turns]
    assert refused(api, "/v1/messages", bodies) == {"image", "document"}
    tools = samples(anthropic.types.ToolUnionParam)
    bodies = [(tool.get("type", "custom"), {"messages": [ASK], "tools": [tool]}) for tool in tools]
    assert {kind.partition("_")[0] for kind in refused(api, "/v1/messages", bodies)} <= {
        "browser",
        "computer",
    }


def test_anthropics_client_tools_are_shown_and_its_servers_blocks_skipped(api):
    tools = [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
        {"type": "memory_20250818", "name": "memory"},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    searched = [
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "a"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": [{"type": "web_search_result"}]},
        {"type": "text", "text": "Found."},
    ]
    document = {"type": "document", "title": "Title", "source": {"type": "text", "data": "Body"}}
    messages = [ASK, {"role": "assistant", "content": searched}, {"role": "user", "content": [document]}]
    api.post("/v1/messages", messages=messages, tools=tools)
    assert list(offered(api)) == [tool["name"] for tool in tools[:3]]
    assert "assistant\nFound.<|im_end|>\n<|im_start|>user\nTitle\nBody<|im_end|>" in prompt(api)


def test_an_image_in_a_tools_result_becomes_a_note_on_each_route(api):
    def parts(text, image):
        return [{"type": text, "text": "Before"}, {"type": image, "image_url": "data:image/png;base64,AAAA"}]

    result = {"type": "tool_result", "tool_use_id": "1", "content": parts("text", "image")}
    output = {"type": "function_call_output", "call_id": "1", "output": parts("input_text", "input_image")}
    for path, body in {
        "/v1/chat/completions": {"messages": [ASK, {"role": "tool", "content": parts("text", "image_url")}]},
        "/v1/messages": {"messages": [{"role": "user", "content": [result]}]},
        "/v1/responses": {"input": [ASK, output]},
    }.items():
        api.post(path, **body)
        assert "tool\nBefore" in prompt(api) and "image output is left out" in prompt(api)
        assert "AAAA" not in prompt(api)


@both_ways
def test_a_custom_tool_in_chat_completions(api, stream):
    tools = [{"type": "custom", "custom": PATCH}, {"type": "function", "function": READ}]
    allowed = {"mode": "auto", "tools": [{"type": "custom", "custom": {"name": "patch"}}]}
    fields = {"tools": tools, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    api.generator.script = call("patch", {"input": TEXT})
    if stream:
        events = api.events("/v1/chat/completions", messages=[ASK], **fields)
        made, *more = (
            call for event in events for call in event["choices"][0]["delta"].get("tool_calls", ())
        )
        made["custom"]["input"] += "".join(call["custom"]["input"] for call in more)
    else:
        answer = check(
            openai.types.chat.ChatCompletion, api.post("/v1/chat/completions", messages=[ASK], **fields)
        )
        [made] = answer["choices"][0]["message"]["tool_calls"]
    assert (made["type"], made["custom"], list(offered(api))) == (
        "custom",
        {"name": "patch", "input": TEXT},
        ["patch"],
    )

    history = [ASK, {"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": "ok"}]
    api.post("/v1/chat/completions", messages=history, **fields)
    assert call("patch", {"input": TEXT}) in prompt(api)
