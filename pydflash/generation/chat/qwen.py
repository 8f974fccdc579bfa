"""What we add to llama.cpp's handling of Qwen3-Coder's and Qwen3.5's calls: <function=f><parameter=a>..."""

import json
import re
from collections.abc import Sequence

from pydflash.generation.chat.gbnf import literal
from pydflash.generation.chat.request import Function

_TAG = re.compile(
    r"</?think>|</?tool_call>|\n</parameter>\n|<function=([^<>\n]+)>|\n<parameter=([^<>\n]+)>(?=\n)"
)
_UNFINISHED_TAG = re.compile(r"\n?(<[^<>\n]{0,200}>?)?\Z")
_STRING_ARGUMENT = re.compile(r"^(tool-(\d+)-arg-(\d+) ::= .*)xml-arg-string", re.MULTILINE)


def is_its_template(source: str) -> bool:
    return all(tag in source for tag in ("<tool_call>", "<function=", "<parameter="))


def mended(reply: str, partial: bool, functions: Sequence[Function], generation_prompt: str) -> str:
    """The reply with the two tags that these models leave out at times: <tool_call> and </parameter>."""
    parameters = {function.name: function.properties.keys() for function in functions}
    thinking = generation_prompt.rfind("<think>") > generation_prompt.rfind("</think>")
    in_call = in_value = False
    unseen: set[str] = set()
    pieces, done, position = [], 0, 0
    while tag := _TAG.search(reply, position):
        missing = ""
        position = tag.end() - tag[0].endswith("\n")  # The next tag may begin with this line end.
        if tag[2] in unseen:
            missing, in_value = "\n</parameter>" * in_value, True
            unseen.remove(tag[2])
        elif in_value:
            in_value = tag[0] != "\n</parameter>\n"
        elif tag[1] in parameters and not thinking:
            missing, in_call = "<tool_call>\n" * (not in_call), True
            unseen = set(parameters[tag[1]])
        else:
            thinking = tag[0] == "<think>" or (thinking and tag[0] not in ("</think>", "<tool_call>"))
            in_call = tag[0] == "<tool_call>" or (in_call and tag[0] != "</tool_call>")
            unseen = unseen if in_call else set()
        pieces += [reply[done : tag.start()], missing]
        done = tag.start()
    reply = "".join([*pieces, reply[done:]])
    unfinished = _UNFINISHED_TAG.search(reply, max(0, len(reply) - 256))
    return reply[: unfinished.start()] if partial and unfinished else reply


def with_enums(gbnf: str, functions: Sequence[Function], exact: Sequence[bool]) -> str:
    """llama.cpp's grammar lets a string be any text. This holds those of exact functions to their choices."""

    def narrowed(rule: re.Match[str]) -> str:
        function = functions[int(rule[2])]
        match (
            function.resolved(list(function.properties.values())[int(rule[3])])
            if exact[int(rule[2])]
            else None
        ):
            case {"const": choice}:
                choices = [choice]
            case {"enum": [*choices]} if choices:
                pass
            case _:
                return rule[0]
        texts = (choice if isinstance(choice, str) else json.dumps(choice) for choice in choices)
        return rf'{rule[1]}({" | ".join(map(literal, texts))}) "\n</parameter>\n"'

    return _STRING_ARGUMENT.sub(narrowed, gbnf)
