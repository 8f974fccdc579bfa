"""The grammars that llama.cpp derives from a chat format, made whole, with our own rules inside them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydflash.errors import BadValueError
from pydflash.server import generic_tools, qwen
from pydflash.server.chat_format import ChatFormat, Inputs, Turn
from pydflash.server.conversation import Function
from pydflash.server.errors import refuse
from pydflash.server.grammar import Grammar, literal

_GAP = r"[ \n]{0,2}"
# In some formats, llama.cpp's grammar allows many calls whatever the request says.
_REPEATED_CALL = re.compile(r"(\(tool-call\?? space\)|\(kimi-k3-tool-[\w |-]+\))\+")


def with_content(grammar: Grammar, turn: Turn, content: str) -> str:
    """A turn whose content follows the rule `content`."""
    # To some formats, the line ends after a reasoning that the template has closed are content already.
    opening = turn.generation_prompt.rstrip()
    if opening.endswith(tuple(turn.reasoning_ends)) and (gap := turn.generation_prompt[len(opening) :]):
        content = grammar.rule(f"{literal(gap)}? {content}")
    return grammar.embed(turn.grammar(False, dict.fromkeys(turn.content_nodes, content)), {content})


@dataclass
class Calls:
    """Rules for a reply that may call `functions`. If it is `forced` to, it has no content."""

    grammar: Grammar
    functions: Sequence[Function]
    exact: Sequence[bool]
    """Whose schemas our compiler enforces. llama.cpp's, which serves the others, skips some keywords."""
    forced: bool
    parallel: bool

    def rule(self, turn: Turn, format: ChatFormat) -> str:
        """It begins with the generation prompt."""
        words = [trigger_word(trigger) for trigger in turn.triggers]
        lazy = not self.forced and bool(turn.own_grammar) and all(words)
        if not (self.forced or lazy or any(self.exact)):  # Only a pattern says where a call begins.
            return self.grammar.until([])
        calls = self._embed(turn, lazy, format)
        if not (lazy and words):
            return calls
        text = self.grammar.until(words)
        reasoning = ""
        if turn.reasoning_ends:  # What looks like a call is free in there.
            ends = " | ".join(map(literal, turn.reasoning_ends))
            inside = self.grammar.until(turn.reasoning_ends)
            reasoning = f"({text} {literal(turn.reasoning_start)} {inside} ({ends})?)?"
        return self.grammar.rule(f"{reasoning} {text} {calls}?")

    def generic_rule(self, inputs: Inputs) -> str:
        """For the content alone, in which the generic format puts the calls."""
        format = generic_tools.call_format()
        inputs = replace(inputs, messages=[{"role": "user", "content": ""}])
        turn = format.apply(replace(inputs, continue_final_message=False, add_generation_prompt=True))
        calls = self._embed(turn, True, format)
        return calls if self.forced else self.grammar.rule(f"{self.grammar.until(['<tool_call>'])} {calls}?")

    def _embed(self, turn: Turn, lazy: bool, format: ChatFormat) -> str:
        replacements = dict.fromkeys(turn.content_nodes, self.grammar.rule(_GAP)) if self.forced else {}
        for index, function in enumerate(self.functions):
            try:
                replacements |= self._arguments(turn, index) if self.exact[index] else {}
            except BadValueError as error:
                raise refuse("tools", f"the parameters of {function.name}: {error}") from None
        # LFM2's grammar would let the model call a function that the request does not have.
        gbnf = turn.grammar(lazy, replacements).replace(" | tool-undeclared", "")
        if not self.parallel:
            gbnf = _REPEATED_CALL.sub(r"\1", gbnf)
        if qwen.is_its_template(format.source):
            gbnf = qwen.with_enums(gbnf, self.functions, self.exact)
        return self.grammar.embed(gbnf, set(replacements.values()))

    def _arguments(self, turn: Turn, index: int) -> dict[int, str]:
        """Our rule for each of the parser's nodes that stands for JSON: all the arguments, or one."""
        function = self.functions[index]
        whole = self.grammar.schema({"type": "object", **function.parameters})
        definitions = {
            key: part for key, part in function.parameters.items() if key in ("$defs", "definitions")
        }
        rules = {}
        for node in turn.schema_nodes:
            if not node["name"].startswith(f"tool-{index}-"):
                continue
            if "property" not in node:
                rules[node["node"]] = whole
            elif isinstance(schema := function.properties.get(node["property"]), dict):
                rules[node["node"]] = self.grammar.schema(definitions | schema)
        return rules


def trigger_word(trigger: dict[str, str]) -> str:
    """Empty for a pattern that is more than a word with optional spaces."""
    if "word" in trigger:
        return trigger["word"].rstrip()
    pattern = trigger["pattern"].replace(r"\s*", "")
    return pattern.replace("\\", "") if re.fullmatch(r'(\\\W|[\w":])+', pattern) else ""
