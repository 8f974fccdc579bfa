"""Tools that the client runs, but that an API declares by a type alone. A model gets each as a function."""

from typing import Any

Json = dict[str, Any]

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_TEXTS, _NUMBERS = {"type": "array", "items": _TEXT}, {"type": "array", "items": _NUMBER}


def _function(description: str, required: Json, **optional: Json) -> Json:
    parameters = {"type": "object", "properties": required | optional, "required": list(required)}
    return {"description": description, "parameters": parameters | {"additionalProperties": False}}


def _one_of(words: str) -> Json:
    return {"type": "string", "enum": words.split()}


OPENAI = {
    "local_shell": _function(
        "Runs a program on the user's machine. The command is the program and its arguments.",
        {"command": _TEXTS},
        working_directory=_TEXT,
        timeout_ms=_NUMBER,
    ),
    "shell": _function(
        "Runs shell commands on the user's machine, in order.",
        {"commands": _TEXTS},
        timeout_ms=_NUMBER,
        max_output_length=_NUMBER,
    ),
    "apply_patch": _function(
        "Creates, updates or deletes a file. To create one, start each line of the diff with +. To update "
        "one, start each hunk with a line @@, and each of its lines with a space (kept), - or +. "
        "To delete one, leave the diff empty.",
        {"type": _one_of("create_file update_file delete_file"), "path": _TEXT, "diff": _TEXT},
    ),
    "tool_search": _function("Finds more tools, which can then be called.", {"query": _TEXT}),
}

_EDITING = (
    "view shows a file or a folder, create writes file_text, str_replace replaces the one occurrence of "
    "old_str by new_str, and insert puts insert_text after the line insert_line."
)
_EDITS: Json = {
    "view_range": _NUMBERS,
    "file_text": _TEXT,
    "old_str": _TEXT,
    "new_str": _TEXT,
    "insert_line": _NUMBER,
    "insert_text": _TEXT,
}

ANTHROPIC = {
    "bash": _function(
        "Runs a command in a lasting bash session.", {}, command=_TEXT, restart={"type": "boolean"}
    ),
    "text_editor": _function(
        f"Reads and edits files. {_EDITING}",
        {"command": _one_of("view create str_replace insert"), "path": _TEXT},
        **_EDITS,
    ),
    "memory": _function(
        f"Keeps notes between conversations, in files below /memories. {_EDITING} "
        "rename takes old_path and new_path, and the other commands take path.",
        {"command": _one_of("view create str_replace insert delete rename")},
        **dict.fromkeys(("path", "old_path", "new_path"), _TEXT),
        **_EDITS,
    ),
}
"""By their types, less the date that ends each."""


def check_supported(kind: str) -> None:
    if kind.startswith(("computer", "browser", "video_read")):
        raise ValueError(f"a tool of the type {kind} is not supported; declare its actions as functions")
