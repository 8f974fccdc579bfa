"""The chat format's demands on a reply, for a client that renders its own prompt."""

from typing import Annotated, Literal

from pydantic import Field

from pydflash.generation import Generator, Options
from pydflash.generation.chat.gbnf import Grammar
from pydflash.generation.chat.turn import trigger_word
from pydflash.server.errors import refuse
from pydflash.server.fields import Fields, Sampling
from pydflash.server.settings import Settings

Tag = Annotated[str, Field(min_length=1, max_length=64)]

_PATTERN = 2
_MAX_TRIGGER_CHARACTERS = 128  # of all together; the rules for the text before them grow with its cube


class Trigger(Fields):
    type: Literal[0, 1, 2]
    """llama.cpp's numbers for a token, a word and a pattern."""
    value: Tag


class MarkupFields(Sampling):
    preserved_tokens: list[Tag] = Field(default_factory=list, max_length=256)
    grammar_lazy: bool = False
    grammar_triggers: list[Trigger] = Field(default_factory=list)
    reasoning_budget_tokens: int = Field(-1, ge=-1, lt=2**31)
    reasoning_budget_start_tag: Tag | None = None
    reasoning_budget_end_tag: Tag | None = None
    reasoning_budget_end_tags: list[Tag] = Field(default_factory=list, max_length=8)
    reasoning_budget_message: str = Field("", max_length=1 << 16)

    def options(self, generator: Generator, settings: Settings) -> Options:
        options = super().options(generator, settings)
        start, end = self.reasoning_budget_start_tag or "", self.reasoning_budget_end_tag
        ends = self.reasoning_budget_end_tags or ([end] if end else [])
        budget, message = self.reasoning_budget_tokens, self.reasoning_budget_message
        if budget >= 0 and not (start and ends):
            raise refuse(
                "reasoning_budget_tokens", "it needs reasoning_budget_start_tag and reasoning_budget_end_tag"
            )
        markup = generator.tokenizer.markup(self.preserved_tokens, start, ends, budget, message)
        if self.grammar_lazy or markup.shown_tokens:  # Only the markup's grammar reads those tokens as text.
            markup.grammar = self._whole_grammar(options)
            options |= {"grammar": None, "json_schema": None}
        return {**options, "markup": markup}

    def _whole_grammar(self, options: Options) -> str:
        """A lazy grammar begins at the first trigger, and leaves the text before it free."""
        grammar, gbnf, schema = Grammar(), options.get("grammar"), options.get("json_schema")
        if not gbnf and schema is None:
            return ""
        rule = grammar.embed(gbnf or "") if schema is None else grammar.schema(schema)
        if not self.grammar_lazy:
            return grammar.text(rule)
        words = [
            trigger_word({"pattern" if trigger.type == _PATTERN else "word": trigger.value})
            for trigger in self.grammar_triggers
        ]
        if not words or not all(words):
            raise refuse("grammar_triggers", "grammar_lazy needs some, and a pattern must be a plain word")
        if sum(map(len, words)) > _MAX_TRIGGER_CHARACTERS:
            raise refuse("grammar_triggers", f"they may have {_MAX_TRIGGER_CHARACTERS} characters in all")
        return grammar.text(grammar.until(words, then=rule))
