"""Draw the one-lane rows of `benchmarks/heads.py selector --json` as an SVG bar chart."""

import argparse
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path

from head_cases.report import Report, Row

BARS = {
    "ggml": ("stock ggml", "#9aa3ad"),
    "torch": ("PyTorch", "#e0a030"),
    "ours": ("pydflash", "#1f6fd0"),
    "screened": ("pydflash, screened", "#79b8f3"),
}
INK = "#24292f"
MARGIN, LABEL, PLOT, PANEL, TOP = 20, 48, 340, 440, 108
BAR, GAP = 16, 14


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def legend(report: Report, bars: list[str]) -> Iterator[str]:
    x = MARGIN
    for name in bars:
        label, colour = BARS[name]
        if name == "torch":  # Its head is not quantised.
            label += ", float32" if report.device.startswith("cpu") else ", bf16"
        yield box(x, 60, 12, 12, colour) + text(x + 17, 70, label)
        x += 36 + 7 * len(label)
    yield box(x, 59, 2, 14, INK) + text(x + 8, 70, "time to read the head once")


def panel(left: int, shape: str, rows: list[Row], bars: list[str]) -> Iterator[str]:
    """One shape: a group of bars for each type of head, on one linear scale."""
    scale = PLOT / max(row.best(name).us or 0 for row in rows for name in bars)
    start, height = left + LABEL, len(bars) * BAR
    yield text(start, TOP - 10, shape, 'font-weight="600"')
    for index, row in enumerate(rows):
        top = TOP + index * (height + GAP)
        yield text(start - 8, top + height / 2 + 4, str(row.labels["type"]).upper(), 'text-anchor="end"')
        floor = (row.floor_us or 0) * scale
        for place, name in enumerate(bars):
            result, y = row.best(name), top + place * BAR
            length = (result.us or 0) * scale
            yield box(start, y, length, BAR - 2, BARS[name][1])
            end = floor if 0 < floor - length < 34 else length  # The figure must not cross the floor's line.
            yield text(start + end + 5, y + BAR - 5, str(result), 'font-size="11"')
        if floor:
            yield box(start + floor - 1, top - 2, 2, height + 2, INK)


def draw(report: Report) -> str:
    shapes: dict[str, list[Row]] = {}
    for row in report.rows:
        if row.labels["lanes"] == 1:
            shapes.setdefault(str(row.labels["shape"]), []).append(row)
    if report.benchmark != "selector" or not shapes:
        raise ValueError(
            "the input must come from `benchmarks/heads.py selector --json`, with a row of one lane"
        )
    bars = [name for name in BARS if name in report.contenders]
    width = 2 * MARGIN + PANEL * max(2, len(shapes))
    height = TOP + max(map(len, shapes.values())) * (len(bars) * BAR + GAP) + GAP
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="Arial, sans-serif" font-size="12" fill="{INK}">',
        box(0, 0, width, height, "#ffffff"),
        text(
            MARGIN,
            26,
            "Microseconds to choose one draft; shorter is better",
            'font-size="16" font-weight="600"',
        ),
        text(MARGIN, 45, f"By the type of lm_head. Median, {report.cache} cache, on {report.device}"),
        *legend(report, bars),
    ]
    for index, (shape, rows) in enumerate(shapes.items()):
        parts += panel(MARGIN + index * PANEL, shape, rows, bars)
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("docs/selector.svg"), help="default: %(default)s"
    )
    args = parser.parse_args()
    args.output.write_text(draw(Report.from_dict(json.loads(args.results.read_bytes()))), encoding="utf-8")


if __name__ == "__main__":
    main()
