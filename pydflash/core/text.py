"""Text as people save it: with a byte-order mark, in UTF-16, or with other systems' line ends."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from pydflash.errors import BadValueError

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or marked UTF-32, drop the byte-order mark, and turn CRLF and CR into LF."""
    import chardet  # Importing it takes as long as some commands do.

    encoding = chardet.detect(data, include_encodings=_ENCODINGS, no_match_encoding="utf-8")["encoding"]
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        raise ValueError(f"not UTF-8 or UTF-16 text: {error.reason} at byte {error.start}") from None
    if "\0" in text:
        raise ValueError(f"not UTF-8 or UTF-16 text: character {text.index(chr(0)) + 1} is a NUL")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def well_formed(text: str) -> str:
    """The text with U+FFFD for each lone surrogate, which JSON and Python can hold and UTF-8 cannot."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file, as `decode_text` reads it. "-" is standard input, and `~` the home folder."""
    if path == "-" and sys.stdin is None:
        raise ValueError("standard input is closed")
    data = sys.stdin.buffer.read() if path == "-" else Path(os.path.expanduser(path)).read_bytes()
    try:
        return decode_text(data)
    except ValueError as error:
        raise ValueError(f"{_name(path)}: {error}") from None


def read_prompts(path: str | os.PathLike[str]) -> list[str]:
    """One prompt from each line that is not blank.

    A file named `*.jsonl`, or one that starts with `{"`, is JSON Lines: each line is a string, or an object
    with a string "prompt". In any other file the line itself is the prompt.
    """
    # Not splitlines(), which also cuts at separators that a JSON string may hold.
    lines = {i: line for i, line in enumerate(read_text(path).split("\n"), 1) if line.strip()}
    if not lines:
        raise ValueError(f"{_name(path)} holds no prompts")
    if Path(path).suffix.lower() != ".jsonl" and not "".join(lines[min(lines)].split()).startswith('{"'):
        return list(lines.values())
    return [_json_prompt(line, f"{_name(path)}, line {i}") for i, line in lines.items()]


def parse_json_line(line: str, where: str) -> Any:
    """`where` names the file and the line in the error."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadValueError(f"{where} is not valid JSON: {getattr(error, 'msg', error)}") from None


def _json_prompt(line: str, where: str) -> str:
    value = parse_json_line(line, where)
    prompt = value.get("prompt") if isinstance(value, dict) else value
    if not isinstance(prompt, str):
        raise ValueError(f'{where} must be a string, or an object with a string "prompt"')
    return prompt


def _name(path: str | os.PathLike[str]) -> str:
    return "standard input" if path == "-" else os.fspath(path)
