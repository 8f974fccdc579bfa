"""Whole rows of the target's logits, by the text that they follow."""

from collections import Counter

import numpy as np

from tests.support.hooks import hooks

# So hot that the text does not loop, and only `max_tokens` ends it.
SAMPLED = {"temperature": 1.5, "top_k": 0, "seed": 7, "ignore_eos": True, "cache_prompt": False}


class Rows:
    """While it is entered, it keeps the logits of every node that any generator verifies.

    On leaving, it fails if one text had two rows of logits that differ in a bit. The message names the
    `case` that was set for each.
    """

    def __init__(self):
        self.case, self.logits, self.visits = "", {}, Counter()
        self._first_cases, self._clashes = {}, {}

    def __enter__(self):
        self._hooks = hooks(on_logits=self._add)
        self._hooks.__enter__()
        return self

    def __exit__(self, *error):
        self._hooks.__exit__(*error)
        lines = []
        for (case, first_case), clashes in self._clashes.items():
            positions, gaps = zip(*clashes, strict=True)
            lines.append(
                f"{case} against {first_case}: {len(clashes)} rows differ by up to {np.max(gaps):.3g}, "
                f"at positions {sorted(set(positions))[:8]}"
            )
        if lines:
            raise AssertionError("\n".join([f"logits differ among {self.visits.total()} rows", *lines[:12]]))

    def _add(self, text, logits):
        text, logits = tuple(text), np.array(logits, np.float32)
        self.visits[text] += 1
        first, first_case = (
            self.logits.setdefault(text, logits),
            self._first_cases.setdefault(text, self.case),
        )
        if first.tobytes() != logits.tobytes():
            clashes = self._clashes.setdefault((self.case, first_case), [])
            clashes.append((len(text) - 1, np.abs(first - logits).max()))

    def along(self, text, first):
        """The rows of a text's tokens from position `first` on."""
        return np.array([self.logits[tuple(text[: i + 1])] for i in range(first, len(text))])


def logits_along(load, text, first, width=16):
    """The logits of `text[first:]`, read in chains by the generator that `load` makes for a drafter."""
    generator = load(lambda tokens, budget: text[len(tokens) : len(tokens) + budget])
    found = []
    for start in range(first, len(text), width):
        # A request's first round has no draft, so the bias makes it pick the text's next token.
        options = {"logit_bias": {text[start]: 1e6}, "draft_max": width - 1, "max_tokens": width + 1}
        with Rows() as rows:
            stream = generator.stream(text[:start], **SAMPLED, **options, speculation="chain")
            try:
                next(stream), next(stream)
            except RuntimeError as error:
                if "not finite" not in str(error):
                    raise
                return np.full((len(text) - first, generator.info.vocab_size), np.nan)
            stream.close()
        found.extend(rows.along(text[: start + width], start))
    return np.array(found)
