"""The server's counts, in Prometheus's text format and under llama-server's names where it has one."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal, get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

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


class Metrics(Collector):
    """One thread records, and any may read. `load` gives the replies that run, and those that wait."""

    def __init__(self, load: Callable[[], tuple[int, int]]) -> None:
        self._load = load
        self.totals = {name: 0.0 for name, _ in _COUNTERS.values()}
        self._outcomes = Counter[Outcome]()

    def record(self, outcome: Outcome, stats: Stats) -> None:
        counts = stats.as_dict() | {"read_tokens": stats.prompt_tokens - stats.cached_tokens}
        for name in self.totals:
            self.totals[name] += counts[name]
        self._outcomes[outcome] += 1

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        running, waiting = self._load()
        yield GaugeMetricFamily("llamacpp:requests_processing", "Replies that hold a lane.", running)
        yield GaugeMetricFamily("llamacpp:requests_deferred", "Replies that wait for a lane.", waiting)
        ended = CounterMetricFamily("pydflash:requests_total", "Replies that have ended.", labels=["outcome"])
        for outcome in get_args(Outcome):
            ended.add_metric([outcome], self._outcomes[outcome])
        yield ended
        for name, (total, meaning) in _COUNTERS.items():
            yield CounterMetricFamily(name, meaning, self.totals[total])
