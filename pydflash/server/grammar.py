"""Building one GBNF grammar out of several."""

import re
from collections.abc import Mapping
from typing import Any

from pydflash.generation.schema import schema_grammar

# A literal, a class, a count, a token or a comment; or else a rule's name.
_LEXEME = re.compile(
    r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^]\\])*]|\{[^}]*}|<[^>]*>|#[^\n]*|([A-Za-z0-9-]+)', re.DOTALL
)


def literal(text: str) -> str:
    return '"' + re.sub(r'[\x00-\x1f"\\]', lambda found: f"\\x{ord(found[0]):02x}", text) + '"'


class Grammar:
    """Each method adds rules, and returns the name of the first."""

    def __init__(self) -> None:
        self._rules: list[str] = []

    def text(self, root: str) -> str:
        return "\n".join([f"root ::= {root}", *self._rules, ""])

    def rule(self, body: str) -> str:
        name = self._fresh() + "root"
        self._rules.append(f"{name} ::= {body}")
        return name

    def embed(self, gbnf: str) -> str:
        """A whole grammar, with its rules renamed to be its own."""
        prefix = self._fresh()
        self._rules.append(_LEXEME.sub(lambda found: prefix + found[1] if found[1] else found[0], gbnf))
        return prefix + "root"

    def schema(self, schema: Mapping[str, Any] | str) -> str:
        return self.embed(schema_grammar(schema))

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
