"""The server's counts, in Prometheus's text format and under llama-server's names where it has one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Literal, get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from pydflash.generation import Stats
from pydflash.generation.info import CacheUsage

Outcome = Literal["finished", "cancelled", "failed"]

_COUNTERS = {
    "llamacpp:prompt_tokens_total": ("read_tokens", "Prompt tokens that were read."),
    "llamacpp:prompt_tokens_cached_total": ("cached_tokens", "Prompt tokens that came from the cache."),
    "llamacpp:prompt_seconds_total": ("prompt_seconds", "Time spent on prompts."),
    "llamacpp:tokens_predicted_total": ("tokens", "Generated tokens."),
    "llamacpp:tokens_predicted_seconds_total": ("decode_seconds", "Time that replies spent in rounds."),
    "llamacpp:n_decode_total": ("steps", "Steps of the generator, each for all busy slots."),
    "llamacpp:spec_decode_num_draft_tokens_total": ("drafted_tokens", "Drafted tokens."),
    "llamacpp:spec_decode_num_accepted_tokens_total": ("accepted_tokens", "Drafted tokens that were right."),
    "llamacpp:spec_decode_num_drafts_total": ("drafts", "Drafts that were verified."),
    "pydflash:rounds_total": ("rounds", "Rounds, counted once for each reply that took part."),
}
_OF_STATS = (
    "cached_tokens",
    "prompt_seconds",
    "tokens",
    "decode_seconds",
    "drafted_tokens",
    "accepted_tokens",
    "rounds",
)


class Metrics(Collector):
    """One thread records, and one other reads. `load` gives the replies that run, and those that wait."""

    def __init__(self, load: Callable[[], tuple[int, int]], pool: Callable[[], CacheUsage]) -> None:
        self._load, self._pool = load, pool
        self.totals = defaultdict[str, float](float)
        self._at_last_scrape = self.totals.copy()
        self._longest_text = 0
        self._accepted_at = defaultdict[int, int](int)
        self._outcomes = Counter[Outcome]()

    def record_step(self, busy_slots: int) -> None:
        self.totals["steps"] += 1
        self.totals["busy_slots"] += busy_slots

    def record_progress(self, before: Stats, now: Stats) -> None:
        """What one round has added to a reply."""
        totals = self.totals
        for name in _OF_STATS:
            totals[name] += getattr(now, name) - getattr(before, name)
        if not before.prompt_tokens:
            totals["read_tokens"] += now.prompt_tokens - now.cached_tokens
        totals["tokens_of_rounds"] += max(now.tokens, 1) - max(before.tokens, 1)  # The first is the prompt's.
        totals["drafts"] += now.drafted_tokens > before.drafted_tokens
        for position in range(now.accepted_tokens - before.accepted_tokens):
            self._accepted_at[position] += 1
        self._longest_text = max(self._longest_text, now.prompt_tokens + now.tokens)

    def record_end(self, outcome: Outcome) -> None:
        self._outcomes[outcome] += 1

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        totals = self.totals.copy()
        for name, (total, meaning) in _COUNTERS.items():
            yield CounterMetricFamily(name, meaning, totals[total])

        ended = CounterMetricFamily("pydflash:requests_total", "Replies that have ended.", labels=["outcome"])
        for outcome in get_args(Outcome):
            ended.add_metric([outcome], self._outcomes[outcome])
        yield ended
        accepted = CounterMetricFamily(
            "llamacpp:spec_decode_num_accepted_tokens_per_pos_total",
            "Drafted tokens that were right, by their depth in the draft.",
            labels=["position"],
        )
        for position, count in self._accepted_at.copy().items():
            accepted.add_metric([str(position)], count)
        yield accepted

        pool = self._pool()
        yield GaugeMetricFamily(
            "pydflash:kv_cache_tokens", "Tokens in the pool of KV cache.", pool.used_tokens
        )
        yield GaugeMetricFamily(
            "pydflash:requests_without_room",
            "Replies in a slot that wait for room in it.",
            pool.waiting_requests,
        )
        yield CounterMetricFamily(
            "pydflash:preemptions_total",
            "Times that a reply gave its cache up to an older one.",
            pool.preemptions,
        )

        def recent_rate(tokens: str, seconds: str) -> float:
            time = totals[seconds] - self._at_last_scrape[seconds]
            return (totals[tokens] - self._at_last_scrape[tokens]) / time if time else 0

        running, waiting = self._load()
        prompt_rate = recent_rate("read_tokens", "prompt_seconds")
        reply_rate = recent_rate("tokens_of_rounds", "decode_seconds")
        self._at_last_scrape = totals
        for name, meaning, value in [
            ("prompt_tokens_seconds", "Prompt tokens a second, since the last scrape.", prompt_rate),
            ("predicted_tokens_seconds", "A reply's tokens a second, since the last scrape.", reply_rate),
            ("requests_processing", "Replies that hold a slot.", running),
            ("requests_deferred", "Replies that wait for a slot.", waiting),
            ("n_busy_slots_per_decode", "Mean busy slots.", totals["busy_slots"] / max(totals["steps"], 1)),
            ("n_tokens_max", "The most tokens in a prompt and its reply.", self._longest_text),
        ]:
            yield GaugeMetricFamily(f"llamacpp:{name}", meaning, value)
