"""The kernel benchmarks' results, as a table and as JSON."""

import statistics
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from pydflash.bench.report import table

_TIMINGS = {"graph": "in a CUDA graph", "calls": "plain calls"}


@dataclass
class Result:
    contender: str
    variant: str
    timing: str  # "graph" or "calls"
    us: float | None = None
    agreement: float | None = None  # the share of its answer that equals ours
    error: str | None = None

    @property
    def differs(self) -> bool:
        """Whether it differs from ours by more than rounding, which seldom changes half an answer."""
        return self.agreement is not None and self.agreement < 0.5

    def __str__(self) -> str:
        if self.us is None:
            return "failed"
        return _microseconds(self.us) + ("*" if self.differs else "")


@dataclass
class Row:
    labels: dict[str, str | int]
    floor_us: float | None
    results: list[Result]

    def best(self, contender: str) -> Result:
        """The contender's fastest variant."""
        results = (result for result in self.results if result.contender == contender)
        return min(results, key=lambda result: (result.us is None, result.us or 0))

    def __str__(self) -> str:
        labels = ", ".join(f"{key} {value}" for key, value in self.labels.items())
        names = dict.fromkeys(result.contender for result in self.results)
        return f"{labels}: " + ", ".join(f"{name} {self.best(name)}" for name in names)


@dataclass
class Report:
    benchmark: str
    device: str
    build: dict[str, str]
    bandwidth: float | None  # bytes a second
    cache: str
    contenders: dict[str, str]
    rows: list[Row]

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        rows = [Row(**row | {"results": [Result(**r) for r in row["results"]]}) for row in fields["rows"]]
        return replace(cls(**fields), rows=rows)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def failed(self) -> bool:
        return any(result.error for row in self.rows for result in row.results)

    def __str__(self) -> str:
        cells = [[*self.rows[0].labels, "floor", *self.contenders]]
        for row in self.rows:
            floor = "" if row.floor_us is None else _microseconds(row.floor_us)
            cells.append(
                [*map(str, row.labels.values()), floor, *(str(row.best(c)) for c in self.contenders)]
            )
        title = f"{self.benchmark} on {self.device}: median microseconds a call, {self.cache} cache"
        return "\n".join([title, "", table(cells), "", *(f"- {note}" for note in self._notes())])

    def _notes(self) -> list[str]:
        if self.bandwidth:
            notes = [
                f"floor: the bytes that a call must read, at the {self.bandwidth / 1e9:.1f} GB/s measured"
            ]
        else:
            notes = ["floor: measuring a GPU's bandwidth needs PyTorch with CUDA"]
        for name, text in self.contenders.items():
            shown = [row.best(name) for row in self.rows]
            facts = [_TIMINGS[shown[0].timing]]
            if variants := sorted({result.variant for result in shown} - {""}):
                facts.append("with " + " or ".join(variants))
            if shares := [result.agreement for result in shown if result.agreement is not None]:
                facts.append(f"{statistics.mean(shares):.1%} equal to ours")
            notes.append(f"{name}: {text} ({'; '.join(facts)})")
        if any(row.best(name).differs for row in self.rows for name in self.contenders):
            notes.append("*: less than half of this answer equals ours")
        failures = (result for row in self.rows for result in row.results if result.error)
        notes += dict.fromkeys(f"{f'{r.contender} {r.variant}'.strip()} failed: {r.error}" for r in failures)
        return notes


def _microseconds(us: float) -> str:
    return f"{us:.1f}" if us < 100 else f"{us:.0f}"
