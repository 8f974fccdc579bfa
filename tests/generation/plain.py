"""Plain decoding, which every other way to generate is compared with."""

import numpy as np

DEFAULTS = {"temperature": 0, "top_p": 1, "max_tokens": 24}
SEEDED = {"temperature": 0.8, "seed": 7}

_DRAFTING = ("speculation", "draft_max", "draft_p_min", "tree_budget", "cache_prompt", "lookup_max")


class Plain:
    """A generator with no drafter. `slack` is how far rounding may move a logit; at 0 texts may not part."""

    def __init__(self, generator, slack):
        self.generator, self.slack, self._outputs = generator, slack, {}

    def generate(self, prompt, **options):
        options = {name: value for name, value in (DEFAULTS | options).items() if name not in _DRAFTING}
        key = repr((prompt, sorted(options.items())))
        if key not in self._outputs:
            self._outputs[key] = self.generator.generate(
                prompt, speculation="off", cache_prompt=False, **options
            )
        return self._outputs[key]

    def forget(self):
        self._outputs.clear()

    def text(self, prompt, **options):
        """The prompt's tokens, and those that follow."""
        return self.generator.encode(prompt) + self.generate(prompt, **options).tokens

    def compare(self, generator, prompt, **options):
        """Generates, and checks the output."""
        output = generator.generate(prompt, **DEFAULTS | options)
        self.check(output, prompt, **options)
        return output

    def check(self, output, prompt, **options):
        """Fails unless `output` is the plain one, or parts from it at a near tie. True if it is whole."""
        expected = self.generate(prompt, **options)
        parting = self.check_parting(output.tokens, expected.tokens, prompt, **options)
        if self.generator.info.exact and not self.slack:
            assert output.logprobs == expected.logprobs
        elif expected.logprobs is not None:
            values = (_values(own.logprobs[:parting]) for own in (output, expected))
            np.testing.assert_allclose(*values, atol=2 * self.slack or 1e-3)
        if parting is None:
            for field in "text", "finish_reason", "stop":
                assert getattr(output, field) == getattr(expected, field)
        return parting is None

    def check_parting(self, tokens, expected, prompt, **options):
        """Where `tokens` part from `expected`, if they do. It must be at a near tie."""
        pairs = enumerate(zip(tokens, expected, strict=False))
        parting = next((i for i, (got, wanted) in pairs if got != wanted), None)
        if parting is None or not self.slack:
            assert tokens == expected
            return None
        before, rivals = (
            self.generator.encode(prompt) + expected[:parting],
            (tokens[parting], expected[parting]),
        )
        for token, rival in rivals, rivals[::-1]:
            assert self._nearly_picks(token, rival, before, options), (
                f"{tokens} parts from {expected} at token {parting}, which is no near tie"
            )
        return parting

    def _nearly_picks(self, token, rival, before, options):
        """Whether moving the two logits by the slack makes plain decoding pick `token` after `before`."""
        bias = dict(options.get("logit_bias", {}))
        # A grammar cannot start in the middle, but it allows both tokens, so these two alone compete.
        lift = 100 if options.keys() & {"grammar", "json_schema"} else 0
        bias[token] = bias.get(token, 0) + lift + self.slack
        bias[rival] = bias.get(rival, 0) + lift - self.slack
        changes = {"max_tokens": 1, "logit_bias": bias, "grammar": None, "json_schema": None}
        return self.generate(before, **options | changes).tokens == [token]


def _values(logprobs):
    return [[own.logprob, *(value for _, value in own.top)] for own in logprobs]
