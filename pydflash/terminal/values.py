"""The values of flags, from llama.cpp's spellings to the API's."""

import json
import re
from argparse import ArgumentTypeError
from typing import Any

from pydflash import _native
from pydflash.core.text import read_text
from pydflash.formats import hub
from pydflash.generation.samplers import sampler_names
from pydflash.terminal.console import explain, warn

_SWITCH = {
    **dict.fromkeys(("on", "enabled", "true", "1"), True),
    **dict.fromkeys(("off", "disabled", "false", "0"), False),
    **dict.fromkeys(("auto", "-1")),
}
_ESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"'": b"'", b'"': b'"', b"\\": b"\\"}


def text(value: str) -> str:
    """Text as it was typed, also in a locale that knows only ASCII."""
    try:
        return value.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise ArgumentTypeError("not UTF-8 text") from None


def file_text(path: str) -> str:
    """A file's text, without its last line end."""
    try:
        return read_text(path).removesuffix("\n")
    except (OSError, ValueError) as error:
        raise ArgumentTypeError(explain(error)) from None


def grammar_file(path: str) -> str:
    """An empty grammar stands for none, which nobody means by naming a file."""
    if grammar := file_text(path):
        return grammar
    raise ArgumentTypeError(f"{path} holds no grammar")


def template(value: str) -> str:
    names = _native.builtin_chat_templates()
    if value not in names and "{{" not in value and "{%" not in value:
        raise ArgumentTypeError(f"expected a Jinja template or one of {', '.join(names)}; not {value[:40]!r}")
    return text(value)


def template_file(path: str) -> str:
    return template(file_text(path))


def samplers(value: str) -> list[str]:
    return sampler_letters(value.split(";"))


def sampler_letters(value: str | list[str]) -> list[str]:
    known, unknown = sampler_names(value)
    for name in unknown:
        warn(f"there is no sampler {name!r}, so it is left out")
    return known


def unescape(value: str) -> str:
    r"""Replaces \n, \r, \t, \', \", \\ and \xNN. Any other backslash stays."""

    def replacement(match: re.Match[bytes]) -> bytes:
        return _ESCAPES.get(match[1]) or bytes([int(match[1][1:], 16)])

    try:
        return re.sub(rb"""\\([nrt'"\\]|x[0-9a-fA-F]{2})""", replacement, value.encode()).decode()
    except UnicodeDecodeError:
        raise ValueError(
            r"the \x escapes do not make UTF-8 text; --no-escape leaves them as they are"
        ) from None


def switch(value: str) -> bool | None:
    if value not in _SWITCH:
        raise ArgumentTypeError(f"expected on, off or auto, not {value!r}")
    return _SWITCH[value]


def integer(value: str) -> int:
    try:
        return int(value)
    except ValueError:
        raise ArgumentTypeError(f"expected an integer, not {value!r}") from None


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def count_or_auto(value: str) -> int | None:
    return None if value in ("auto", "-1") else integer(value)


def context(value: str) -> int | str:
    return value if value == "auto" else integer(value)


def gpu_layers(value: str) -> int | None:
    return -1 if value in ("all", "-2") else count_or_auto(value)


def integers(value: str) -> list[int]:
    return list(map(integer, re.split("[,/]+", value)))


def limit(value: str) -> int:
    """-1 is none."""
    if (number := integer(value)) < -1:
        raise ArgumentTypeError(f"expected a whole number or -1, not {value}")
    return min(number, 2**31 - 1)


def devices(value: str) -> str:
    if value.lower() in ("none", "cpu"):
        return "cpu"
    return ",".join(re.sub(r"(?i)^cuda:?(?=\d+$)", "cuda:", name.strip()) for name in value.split(","))


def shares(value: str) -> list[float]:
    try:
        return [float(share) for share in re.split("[,/]+", value)]
    except ValueError:
        raise ArgumentTypeError(f"expected numbers such as 3,1, not {value!r}") from None


def hub_name(value: str) -> str:
    if not hub.is_name(value):
        raise ArgumentTypeError(f"expected user/model or user/model:quant, not {value!r}")
    return value


def logit_bias(value: str) -> tuple[int, float]:
    try:
        _, token, bias = re.split(r"^(\d+)(?=[+-])", value)
        return int(token), float(bias)
    except ValueError:
        raise ArgumentTypeError(
            f"expected a token id and a bias, as in 15043+1 or 15043-inf, not {value!r}"
        ) from None


def json_object(value: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text(value))
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ArgumentTypeError(f"expected a JSON object, not {value!r}")
    return parsed
