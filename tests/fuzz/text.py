"""Fuzzes the parsers of text: `python -m tests.fuzz.text --seconds 300`. Repeat a finding with `--seeds N`.

Each check makes an input from a seed, and asserts that it is refused or agrees with another implementation.
"""

import argparse
import contextlib
import faulthandler
import functools
import itertools
import json
import re
import sys
import time
import traceback
from collections import Counter
from decimal import Decimal
from random import Random

import jsonschema

from pydflash import _native
from pydflash.core.text import decode_text
from pydflash.errors import BadValueError
from pydflash.generation.chat import qwen
from pydflash.generation.chat.calls import Calls, ToolError
from pydflash.generation.chat.gbnf import Grammar
from pydflash.generation.chat.request import ChatInputs, Function, allow_signals
from pydflash.generation.chat.turn import Turn
from pydflash.generation.schema import schema_grammar
from tests.server.models import TEMPLATES
from tests.support.grammars import END, accepts, random_text

LETTERS = "ab1é🙂"
SYNTAX = [*'()[]{}<>|*+?.,^$-!#"\\\n\r\0 09ax', "::=", "root", "(?", "\\u", "\\x", "\\p{", "9" * 10, "🙂"]
TIMES = ["*", "+", "?", "{2}", "{0,2}", "{1,3}", "{2,}"]
NUMBERS = [-100, -3, -1.5, -0.25, 0, 0.001, 0.1, 0.5, 1, 2, 7, 12.75, 99, 1000, 2**53]
NAMES = ["a", "b", "ab", "1", 'é"']
ODD = [None, True, -1, 1e308, 5e-324, 10**30, "#", "#/%", "\ud800", [[]], {"a": []}, {"propertyName": 1}]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def words(random):
    return ["".join(random.choices(LETTERS, k=random.randrange(6))) for _ in range(30)]


def damaged(text, random):
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(text) + 1)
        text = text[:at] + random.choice(["", *SYNTAX]) + text[at + random.randrange(3) :]
    return text


def expression(random, depth=3):
    """One regular language, as GBNF and as a pattern."""
    kind = random.randrange(6 if depth else 3)
    if kind < 3:
        letters = "".join(random.sample(LETTERS, 2))
        chosen = random.choice([f"[{letters}]", f"[^{letters}]", "[1-b]", "[b-🙂]", "."])
        return (chosen, chosen) if kind else (f'"{letters[0]}"', letters[0])
    gbnf, pattern = zip(expression(random, depth - 1), expression(random, depth - 1), strict=True)
    if kind == 3:
        times = random.choice(TIMES)
        return f"({gbnf[0]}){times}", f"(?:{pattern[0]}){times}"
    if kind == 4:
        return " ".join(gbnf), "".join(pattern)
    return f"({' | '.join(gbnf)})", f"(?:{'|'.join(pattern)})"


def pattern(random):
    forms = ["^", "$", "(?={})", "(?!{})", "(?!{}$)", "(^|{})", "{}", "{}", "{}", r"\d", r"\W"]
    return "".join(form.format(expression(random, 2)[1]) for form in random.choices(forms, k=3))


def schema(random, depth=3):
    def inner():
        return schema(random, depth - 1)

    def several():
        return [inner() for _ in range(random.randint(1, 3))]

    groups = {
        "number": {
            **dict.fromkeys(
                ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], lambda: random.choice(NUMBERS)
            ),
            "multipleOf": lambda: random.choice([0.01, 0.25, 1, 1.5, 3, 10]),
        },
        "string": {
            **dict.fromkeys(["minLength", "maxLength"], lambda: random.randrange(5)),
            "pattern": lambda: random.choice(["^[ab]+$", "a1", "^(?!a)[ab1]{2}$", "^[é🙂]"]),
        },
        "array": {
            **dict.fromkeys(["minItems", "maxItems"], lambda: random.randrange(4)),
            "items": inner,
            "prefixItems": several,
        },
        "object": {
            **dict.fromkeys(["minProperties", "maxProperties"], lambda: random.randrange(4)),
            "properties": lambda: {name: inner() for name in random.sample(NAMES, 2)},
            "required": lambda: random.sample(NAMES, random.randrange(3)),
            "patternProperties": lambda: {random.choice(["^a", "b", "^[0-9]"]): inner()},
            "additionalProperties": inner,
            "propertyNames": lambda: random.choice([{"maxLength": 1}, {"enum": NAMES[:3]}]),
        },
        "any": {
            **dict.fromkeys(["allOf", "anyOf", "oneOf"], several),
            "enum": lambda: random.sample([*NUMBERS, *NAMES, None, True, [], [1], {"a": 1}], 4),
            "type": lambda: random.sample(TYPES, 2),
            "items": lambda: {"$ref": "#"},
        },
    }
    if depth == 0:
        return random.choice([True, False, {"const": random.choice(NAMES)}, *({"type": t} for t in TYPES)])
    kind = random.choice(list(groups))
    own = {} if kind == "any" or random.random() < 0.3 else {"type": kind}
    own |= {"type": "integer"} if kind == "number" and random.random() < 0.4 else {}
    keywords = random.sample(list(groups[kind]), random.randint(1, 3))
    return own | {keyword: groups[kind][keyword]() for keyword in keywords}


def follow(gbnf, random):
    """Walks through a grammar. The mask of all tokens must agree with the test of one."""
    matcher = _native.ByteMatcher(gbnf)
    for _ in range(8):
        allowed = [token for token, is_allowed in enumerate(matcher.allowed_tokens()) if is_allowed]
        assert allowed == [token for token in range(END + 1) if matcher.allows(token)], gbnf
        if not allowed or (token := random.choice(allowed)) == END:
            return
        matcher.accept(token)


def check_gbnf(random):
    (first, first_pattern), (second, second_pattern) = expression(random), expression(random)
    alone, embedded = f"root ::= {first} rest\nrest ::= {second}", Grammar()
    for gbnf in alone, embedded.text(embedded.embed(alone)):
        for word in words(random):
            assert accepts(gbnf, word) == bool(re.fullmatch(first_pattern + second_pattern, word)), (
                gbnf,
                word,
            )


def check_recursive_gbnf(random):
    """The short texts of a grammar can be listed, by applying its rules until nothing new comes."""
    names = ["root", "x", "y"]
    rules = {
        name: [random.choices([*names, '"a"', '"b"', '"a"'], k=random.randrange(4)) for _ in range(2)]
        for name in names
    }
    gbnf = "".join(
        f"{name} ::= {' | '.join(' '.join(way) or '()' for way in rules[name])}\n" for name in names
    )
    _native.ByteMatcher(gbnf)
    texts, count = {name: set() for name in names} | {'"a"': {"a"}, '"b"': {"b"}}, 0
    while count < (count := sum(map(len, texts.values()))):
        for name, way in [(own, way) for own in names for way in rules[own]]:
            found = {""}
            for symbol in way:
                found = {start + end for start in found for end in texts[symbol] if len(start + end) <= 4}
            texts[name] |= found
    for text in ("".join(text) for length in range(5) for text in itertools.product("ab", repeat=length)):
        assert accepts(gbnf, text) == (text in texts["root"]), (gbnf, text)


def check_damaged_gbnf(random):
    follow(damaged(f'root ::= {expression(random)[0]} x # note\nx ::= <[1,5-9]> x | "\\x41"', random), random)


def check_pattern(random):
    source = pattern(random)
    gbnf = schema_grammar({"anyOf": [{"type": "string", "pattern": source}, {"type": "null"}]})
    for word in words(random):
        expected = bool(re.search(source, word, re.ASCII))
        assert accepts(gbnf, f'"{word}"') == expected, (source, word)


def check_damaged_pattern(random):
    follow(schema_grammar({"type": "string", "pattern": damaged(pattern(random), random)}), random)


class RepeatedName(Exception):
    """A grammar cannot tell that a name which no schema lists has come before."""


def exact(text):
    def unique(pairs):
        if len(found := dict(pairs)) < len(pairs):
            raise RepeatedName
        return found

    def number(digits):
        return int(value) if (value := Decimal(digits)) == value.to_integral_value() else value

    return json.loads(text, parse_float=number, object_pairs_hook=unique)


def check_schema(random):
    source = json.dumps(schema(random))
    gbnf, validator = schema_grammar(source), jsonschema.Draft202012Validator(exact(source))
    for text in filter(None, (random_text(gbnf, random, 100) for _ in range(4))):
        try:
            assert validator.is_valid(exact(text)), (source, text)
        except (RepeatedName, ArithmeticError):
            continue


def check_damaged_schema(random):
    source = json.dumps(schema(random))
    if random.random() < 0.2:
        source = damaged(source, random)
    else:
        found = random.choice(list(re.finditer(r'"\w+": ', source)))
        keyword = random.choice([found[0], '"$ref": ', '"format": ', '"discriminator": ', '"const": '])
        entry = f'{keyword}{json.dumps(random.choice(ODD))}, "x": '
        source = source[: found.start()] + entry + source[found.end() :]
    follow(schema_grammar(source), random)


@functools.cache
def renderer(style):
    return _native.ChatRenderer(TEMPLATES[style], [], "", "")


def check_tool_call(random):
    function = Function(
        name=damaged("f", random) or "f",
        parameters={"properties": {"a": schema(random), "b": {"$ref": "#/properties/a"}}},
        strict=random.random() < 0.5,
    )
    tools = [vars(function)]
    parameters = "<parameter=a>\n1\n</parameter>\n<parameter=b>\n[]\n</parameter>"
    tagged = f"<function={function.name}>\n{parameters}\n</function>"
    for style, call in (
        ("tagged", tagged),
        ("json", json.dumps({"name": function.name, "arguments": {"a": 1}})),
    ):
        rendered = ChatInputs([{"role": "user", "content": "a"}], tools).render(renderer(style))
        turn = Turn(rendered.turn(_native.ReplyShape(None, False, None, True), allow_signals))
        reply, partial = damaged(f"</think><tool_call>\n{call}\n</tool_call>", random), random.random() < 0.5
        turn.parse(qwen.mended(reply, partial, [function], turn.generation_prompt), partial)
        grammar = Grammar()
        with contextlib.suppress(ToolError):
            calls = Calls(
                grammar, [function], [random.random() < 0.5], forced=False, parallel=random.random() < 0.5
            )
            follow(grammar.text(calls.rule(turn, style == "tagged")), random)


def check_text_file(random):
    text, encoding = " ".join(words(random)), random.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
    data = bytearray(text.encode(encoding))
    assert decode_text(bytes(data)) == text
    data[random.randrange(len(data))] = random.choice([0, 13, 0xD8, 0xFF])
    try:
        assert not {"\0", "\r"} & set(decode_text(bytes(data)))
    except ValueError as error:
        raise BadValueError(error) from None


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]


def run(check, seed):
    try:
        check(Random(seed))
    except BadValueError:
        return "refused"
    return "worked"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="run just these, however long they take")
    options = parser.parse_args()
    faulthandler.enable()
    deadline, outcomes = time.monotonic() + options.seconds, Counter()
    timed = itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(options.start))
    for seed in options.seeds or timed:
        print(f"seed {seed}", end="\r", file=sys.stderr)  # in case the process does not survive it
        for check in CHECKS:
            try:
                outcomes[run(check, seed)] += 1
            except Exception:
                print(f"seed {seed} {check.__name__}\n{traceback.format_exc(-1)}", flush=True)
                outcomes["findings"] += 1
    print(", ".join(f"{outcomes[name]} {name}" for name in ("worked", "refused", "findings")))
    return outcomes["findings"] > 0


if __name__ == "__main__":
    sys.exit(main())
