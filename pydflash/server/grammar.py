"""Building one GBNF grammar out of several."""

import re
from collections.abc import Mapping
from typing import Any

from pydflash import _native
from pydflash.errors import BadValueError
from pydflash.generation.schema import schema_grammar

# A literal, a class, a count, a token or a comment; or else a rule's name. One that is never closed runs to
# the end, so that no part of the text is read twice.
_LEXEME = re.compile(
    r'"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^]\\])*+]?|\{[^}]*}?|<[^>]*>?|#[^\r\n]*|([A-Za-z0-9-]+)', re.DOTALL
)


def literal(text: str) -> str:
    return '"' + re.sub(r'[\x00-\x1f"\\]', lambda found: f"\\x{ord(found[0]):02x}", text) + '"'


class Grammar:
    """Each method adds rules, and returns the name of the first."""

    def __init__(self) -> None:
        self._rules: list[str] = []
        self._embedded = 0
        self._work = _native.SchemaWork()

    def text(self, root: str) -> str:
        return "\n".join([f"root ::= {root}", *self._rules, ""])

    def rule(self, body: str) -> str:
        name = self._fresh() + "root"
        self._rules.append(f"{name} ::= {body}")
        return name

    def embed(self, gbnf: str) -> str:
        """A whole grammar, with its rules renamed to be its own."""
        self._embedded += len(gbnf)
        if self._embedded > _native.MAX_GRAMMAR_BYTES:
            raise BadValueError(f"the grammar is longer than {_native.MAX_GRAMMAR_BYTES} bytes")
        prefix = self._fresh()
        self._rules.append(_LEXEME.sub(lambda found: prefix + found[1] if found[1] else found[0], gbnf))
        return prefix + "root"

    def schema(self, schema: Mapping[str, Any] | str) -> str:
        return self.embed(schema_grammar(schema, self._work))

    def through(self, tag: str, then: str = "", *, optional: bool = False) -> str:
        """Any text up to the first `tag`, the tag, and `then`. An `optional` tag need never come.

        A rule stands for each count of the tag's characters that has been seen. Only its first may be "<".
        """
        seen = self._fresh()
        for count, character in enumerate(tag):
            ways = [f'"<" {seen}1', f"[^<{character}] {seen}0"]
            ways += [f'"{character}" {seen}{count + 1}'] * (count > 0) + ['""'] * optional
            self._rules.append(f"{seen}{count} ::= {' | '.join(ways)}")
        self._rules.append(f'{seen}{len(tag)} ::= "" {then}')
        return f"{seen}0"

    def _fresh(self) -> str:
        return f"g{len(self._rules)}-"
