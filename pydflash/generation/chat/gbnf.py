"""Building one GBNF grammar out of several."""

import re
from collections.abc import Container, Sequence

from pydflash import _native
from pydflash.errors import BadValueError
from pydflash.generation.schema import Schema, schema_grammar

# A literal, a class, a count, a token or a comment; or else a rule's name. One that is never closed runs to
# the end, so that no part of the text is read twice.
_LEXEME = re.compile(
    r'"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^]\\])*+]?|\{[^}]*}?|<[^>]*>?|#[^\r\n]*|([A-Za-z0-9-]+)', re.DOTALL
)
_END = 256  # the token with which a `ByteMatcher` ends


def literal(text: str) -> str:
    return '"' + re.sub(r'[\x00-\x1f"\\]', lambda found: f"\\x{ord(found[0]):02x}", text) + '"'


def matches(gbnf: str, text: str) -> bool:
    """Whether a grammar allows a whole text."""
    matcher = _native.ByteMatcher(gbnf)
    for byte in text.encode():
        if not matcher.allows(byte):
            return False
        matcher.accept(byte)
    return matcher.allows(_END)


class Grammar:
    """Each method adds rules, and returns the name of the first."""

    def __init__(self) -> None:
        self._rules: list[str] = []
        self.embedded_bytes = 0
        self.work = _native.SchemaWork()
        """What is left of the limit that all its schemas share."""

    def text(self, root: str) -> str:
        return "\n".join([f"root ::= {root}", *self._rules, ""])

    def rule(self, body: str) -> str:
        name = self._fresh() + "root"
        self._rules.append(f"{name} ::= {body}")
        return name

    def embed(self, gbnf: str, ours: Container[str] = ()) -> str:
        """A whole grammar, with its rules renamed to be its own. It may call those of `ours`."""
        self.embedded_bytes += len(gbnf)
        if self.embedded_bytes > _native.MAX_GRAMMAR_BYTES:
            raise BadValueError(f"the grammar is longer than {_native.MAX_GRAMMAR_BYTES} bytes")
        prefix = self._fresh()
        self._rules.append(
            _LEXEME.sub(
                lambda found: prefix + found[1] if found[1] and found[1] not in ours else found[0], gbnf
            )
        )
        return prefix + "root"

    def schema(self, schema: Schema) -> str:
        return self.embed(schema_grammar(schema, self.work))

    def until(self, words: Sequence[str], then: str | None = None) -> str:
        """Any text that holds none of the words. The rule `then`, which begins with one, may follow it.

        A rule stands for each start of a word that the text may end with.
        """
        prefix, starts = self._fresh(), sorted({word[:i] for word in words for i in range(len(word))} | {""})
        for number, start in enumerate(starts):
            ways, taken = ['""'], ""
            if then and any((start + word).find(word) == len(start) for word in words):
                ways.append(then)
            for character in sorted(set("".join(words))):
                text = start + character
                longest = max((other for other in starts if text.endswith(other)), key=len)
                if longest and not text.endswith(tuple(words)):
                    ways.append(f"{literal(character)} {prefix}{starts.index(longest)}")
                if longest or text.endswith(tuple(words)):
                    taken += f"\\U{ord(character):08x}"
            ways.append(f"{f'[^{taken}]' if taken else '.'} {prefix}0")
            self._rules.append(f"{prefix}{number} ::= {' | '.join(ways)}")
        return f"{prefix}0"

    def _fresh(self) -> str:
        return f"g{len(self._rules)}-"
