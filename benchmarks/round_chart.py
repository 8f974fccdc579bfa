"""Draw results of `versus.py --json` or `large_round.py --json` as an SVG bar chart of whole rounds."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from chart import BAR, GAP, INK, MARGIN, box, text

# Each panel's title, and the modes of llama.cpp and of pydflash that it compares.
PANELS = {
    "A round: draft a chain, and verify it": ("llama.cpp drafting", "chain"),
    "A plain step": ("llama.cpp plain", "off"),
}
SIDES = {"llama.cpp": "#9aa3ad", "pydflash": "#1f6fd0"}
LABEL, PLOT, PANEL, TOP = 140, 290, 350, 104

Rounds = dict[str, dict[str, float]]  # milliseconds, by pair and mode


def panel(left: int, title: str, rounds: Rounds, scale: float) -> Iterator[str]:
    yield text(left, TOP - 10, title, 'font-weight="600"')
    for index, times in enumerate(rounds.values()):
        for place, (mode, colour) in enumerate(zip(PANELS[title], SIDES.values(), strict=True)):
            y, length = TOP + index * (2 * BAR + GAP) + place * BAR, times[mode] * scale
            yield box(left, y, length, BAR - 2, colour)
            yield text(left + length + 5, y + BAR - 5, f"{times[mode]:.2f}", 'font-size="11"')


def draw(rounds: Rounds, device: str) -> str:
    left = MARGIN + LABEL
    width, height = left + len(PANELS) * PANEL, TOP + len(rounds) * (2 * BAR + GAP) + GAP
    longest = max(times[mode] for times in rounds.values() for modes in PANELS.values() for mode in modes)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="Arial, sans-serif" font-size="12" fill="{INK}">',
        box(0, 0, width, height, "#ffffff"),
        text(MARGIN, 26, "Milliseconds a round; shorter is better", 'font-size="16" font-weight="600"'),
        text(MARGIN, 45, f"Greedy and warm, on {device}"),
    ]
    for place, (side, colour) in enumerate(SIDES.items()):
        parts.append(
            box(MARGIN + 100 * place, 60, 12, 12, colour) + text(MARGIN + 100 * place + 17, 70, side)
        )
    for index, pair in enumerate(rounds):
        parts.append(text(left - 8, TOP + index * (2 * BAR + GAP) + BAR + 3, pair, 'text-anchor="end"'))
    for index, title in enumerate(PANELS):
        parts += panel(left + index * PANEL, title, rounds, PLOT / longest)
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "results", type=Path, nargs="+", help="a file for each pair, whose name labels its bars"
    )
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("docs/rounds.svg"), help="default: %(default)s"
    )
    args = parser.parse_args()
    results = {path.stem: json.loads(path.read_bytes()) for path in args.results}
    rounds = {pair: {row["mode"]: row["round_ms"] for row in own["rows"]} for pair, own in results.items()}
    for pair, times in rounds.items():
        if missing := [mode for modes in PANELS.values() for mode in modes if not times.get(mode)]:
            parser.error(f"the results for {pair} have no time for the mode {missing[0]!r}")
    device = " and ".join(sorted({own["device"] for own in results.values()}))
    args.output.write_text(draw(rounds, device), encoding="utf-8")


if __name__ == "__main__":
    main()
