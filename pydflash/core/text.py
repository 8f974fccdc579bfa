"""Text as people save it: with a byte-order mark, in UTF-16, or with Windows line ends."""

import codecs
import json
import os
import sys
from pathlib import Path

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or marked UTF-32, drop the byte-order mark, and turn CRLF into LF."""
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"not UTF-8 or UTF-16 text: {error.reason} at byte {error.start}") from None
    if "\0" in text:
        raise ValueError("not UTF-8 or UTF-16 text: it holds a null character")
    return text.replace("\r\n", "\n")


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


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    if 0 not in data:
        return "utf-8"
    # Text has zero bytes only in UTF-16, where they are the high halves of spaces, digits and Latin letters.
    return "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"


def _json_prompt(line: str, where: str) -> str:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON: {getattr(error, 'msg', error)}") from None
    prompt = value.get("prompt") if isinstance(value, dict) else value
    if not isinstance(prompt, str):
        raise ValueError(f'{where} must be a string, or an object with a string "prompt"')
    return prompt


def _name(path: str | os.PathLike[str]) -> str:
    return "standard input" if path == "-" else os.fspath(path)
