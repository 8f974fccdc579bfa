"""The grammars that llama.cpp derives from a chat format, made whole, with our own rules inside them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pydflash.errors import BadValueError
from pydflash.generation.chat import qwen
from pydflash.generation.chat.gbnf import Grammar, literal
from pydflash.generation.chat.request import Function, Json
from pydflash.generation.chat.turn import Turn
from pydflash.generation.schema import schema_grammar

_GAP = r"[ \n]{0,2}"
# In some formats, llama.cpp's grammar allows many calls whatever the request says.
_REPEATED_CALL = re.compile(r"(\(tool-call\?? space\)|\(kimi-k3-tool-[\w |-]+\))\+")
# Optional tools' schemas leave the rest of a grammar's size to the format's own rules.
_MAX_OPTIONAL_BYTES = 1 << 20
# The rules that a schema may spend on the order of properties, once the grammar has reached a size.
_ORDER_STATES = ((640 << 10, 1), (384 << 10, 64), (0, 1024))


class ToolError(BadValueError):
    """No grammar can follow a tool's parameters."""


def with_content(grammar: Grammar, turn: Turn, content: str) -> str:
    """A turn whose content follows the rule `content`."""
    # To some formats, the line ends after a reasoning that the template has closed are content already.
    opening = turn.generation_prompt.rstrip()
    if opening.endswith(tuple(turn.reasoning_ends)) and (gap := turn.generation_prompt[len(opening) :]):
        content = grammar.rule(f"{literal(gap)}? {content}")
    replacements = dict.fromkeys(turn.content_nodes, content) | _free_reasoning(grammar, turn)
    return grammar.embed(turn.grammar(False, replacements), set(replacements.values()))


def _free_reasoning(grammar: Grammar, turn: Turn) -> dict[int, str]:
    """Rules under which the reasoning may mention the tags of calls."""
    if not (turn.call_tags and turn.reasoning_ends):
        return {}
    return dict.fromkeys(turn.reasoning_nodes, grammar.until(turn.reasoning_ends))


@dataclass
class Calls:
    """Rules for a reply that may call `functions`. If it is `forced` to, it has no content."""

    grammar: Grammar
    functions: Sequence[Function]
    exact: Sequence[bool]
    """Whose schemas must be enforced. Where that fails for another function, it gets any JSON."""
    forced: bool
    parallel: bool

    def rule(self, turn: Turn, is_qwen: bool) -> str:
        """It begins with the generation prompt."""
        words = turn.trigger_words
        lazy = not self.forced and bool(turn.own_grammar) and all(words)
        if not (self.forced or lazy or any(self.exact)):  # Only a pattern says where a call begins.
            return self.grammar.until([])
        calls = self._embed(turn, lazy, is_qwen)
        if not lazy:
            return calls
        reply = self.grammar.rule(f"{self.grammar.until(words)} {calls}?") if words else calls
        if not (turn.reasoning_start and turn.reasoning_ends):
            return reply
        before, start, _ = turn.generation_prompt.partition(turn.reasoning_start)
        # Where the prompt leaves the message's header to the model, that is one of the format's tokens.
        headers = " | ".join(
            map(literal, [before] if turn.generation_prompt else ["", *turn.preserved_tokens])
        )
        opening = f"({headers}) {'' if start else _GAP} {literal(turn.reasoning_start)}"
        inside = self.grammar.until(turn.reasoning_ends)  # What looks like a call is free in there.
        ends = " | ".join(map(literal, turn.reasoning_ends))
        return self.grammar.rule(f"{opening} {inside} (({ends}) {reply})? | {reply}")

    def generic_rule(self, turn: Turn) -> str:
        """For the content alone, in which the generic format puts the calls."""
        calls = self._embed(turn, True, False)
        return calls if self.forced else self.grammar.rule(f"{self.grammar.until(['<tool_call>'])} {calls}?")

    def _embed(self, turn: Turn, lazy: bool, is_qwen: bool) -> str:
        replacements = dict.fromkeys(turn.content_nodes, self.grammar.rule(_GAP)) if self.forced else {}
        replacements |= {} if lazy else _free_reasoning(self.grammar, turn)
        nodes: dict[int, list[Json]] = {}
        for node in turn.schema_nodes:
            if named := re.match(r"(?:tool|ling3-arg)-(\d+)-", node["name"]):
                nodes.setdefault(int(named[1]), []).append(node)
        # The schemas share a limit of work, so those that must be enforced go first.
        for index in sorted(range(len(self.functions)), key=lambda index: not self.exact[index]):
            replacements |= self._arguments(index, nodes.get(index, []))
        # LFM2's grammar would let the model call a function that the request does not have.
        gbnf = turn.grammar(lazy, replacements).replace(" | tool-undeclared", "")
        if not self.parallel:
            gbnf = _REPEATED_CALL.sub(r"\1", gbnf)
        if is_qwen:
            gbnf = qwen.with_enums(gbnf, self.functions, self.exact)
        return self.grammar.embed(gbnf, set(replacements.values()))

    def _arguments(self, index: int, nodes: Sequence[Json]) -> dict[int, str]:
        """Our rule for each of the parser's nodes that stands for JSON: all the arguments, or one."""
        function = self.functions[index]
        definitions = {
            key: part for key, part in function.parameters.items() if key in ("$defs", "definitions")
        }
        whole_nodes = [node["node"] for node in nodes if "property" not in node]
        rules = {}
        if whole_nodes:
            rules = dict.fromkeys(whole_nodes, self._schema(index, function.parameters) or self._any_object)
        elif self.exact[index]:
            self._compiled(index, function.parameters)  # It finds what is wrong with the schema as a whole.
        for node in nodes:
            if "property" in node and isinstance(schema := function.properties.get(node["property"]), dict):
                rules[node["node"]] = self._schema(index, definitions | schema) or self._any_value
        return rules

    def _schema(self, index: int, schema: Json) -> str | None:
        gbnf = self._compiled(index, schema)
        if gbnf and (self.exact[index] or self.grammar.embedded_bytes + len(gbnf) <= _MAX_OPTIONAL_BYTES):
            return self.grammar.embed(gbnf)
        return None

    def _compiled(self, index: int, schema: Json) -> str | None:
        function = self.functions[index]
        states = next(states for size, states in _ORDER_STATES if self.grammar.embedded_bytes >= size)
        try:
            return schema_grammar(schema, self.grammar.work, order_states=states, relaxed=not function.strict)
        except BadValueError as error:
            if self.exact[index]:
                raise ToolError(f"the parameters of {function.name}: {error}") from None
            return None

    @cached_property
    def _any_object(self) -> str:
        return self.grammar.embed(schema_grammar({"type": "object"}))

    @cached_property
    def _any_value(self) -> str:
        return self.grammar.embed(schema_grammar({}))
