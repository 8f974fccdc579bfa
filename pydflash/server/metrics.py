"""The server's counts, in Prometheus's text format and under llama-server's names where it has one."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, get_args

from pydflash.generation import Stats

Outcome = Literal["finished", "cancelled", "failed"]

_COUNTERS = {
    "llamacpp:prompt_tokens_total": ("read_tokens", "Prompt tokens that were read."),
    "pydflash:prompt_tokens_cached_total": ("cached_tokens", "Prompt tokens that came from the cache."),
    "llamacpp:prompt_seconds_total": ("prompt_seconds", "Time spent on prompts."),
    "llamacpp:tokens_predicted_total": ("tokens", "Generated tokens."),
    "llamacpp:tokens_predicted_seconds_total": ("decode_seconds", "Time that replies spent in rounds."),
    "llamacpp:spec_decode_num_draft_tokens_total": ("drafted_tokens", "Drafted tokens."),
    "llamacpp:spec_decode_num_accepted_tokens_total": ("accepted_tokens", "Drafted tokens that were right."),
    "pydflash:rounds_total": ("rounds", "Rounds, counted once for each reply that took part."),
}


class Metrics:
    """One thread records, and any may read."""

    def __init__(self) -> None:
        self._totals = {name: 0.0 for name, _ in _COUNTERS.values()}
        self._outcomes = Counter[Outcome]()

    def record(self, outcome: Outcome, stats: Stats) -> None:
        counts = stats.as_dict() | {"read_tokens": stats.prompt_tokens - stats.cached_tokens}
        for name in self._totals:
            self._totals[name] += counts[name]
        self._outcomes[outcome] += 1

    def text(self, running: int, waiting: int) -> str:
        return "".join(self._families(running, waiting))

    def _families(self, running: int, waiting: int) -> Iterator[str]:
        yield _family("llamacpp:requests_processing", "Replies that hold a lane.", {"": running})
        yield _family("llamacpp:requests_deferred", "Replies that wait for a lane.", {"": waiting})
        outcomes = {f'{{outcome="{name}"}}': float(self._outcomes[name]) for name in get_args(Outcome)}
        yield _family("pydflash:requests_total", "Replies that have ended.", outcomes)
        for name, (total, meaning) in _COUNTERS.items():
            yield _family(name, meaning, {"": self._totals[total]})


def _family(name: str, meaning: str, samples: dict[str, float]) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    lines = (f"{name}{labels} {value:.15g}\n" for labels, value in samples.items())
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n{''.join(lines)}"
