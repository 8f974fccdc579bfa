"""Draw the results of `race.py -o FILE` as an SVG bar chart of rounds and prompts."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from chart import BAR, GAP, INK, MARGIN, box, text

# The cases that are drawn, with their labels and the prompt that stands for each.
CASES = {
    "8b": ("8B, Q4_K", 2048),
    "27b-ud-q4": ("27B, UD-Q4_K_XL", 8192),
    "27b-ud-q2": ("27B, UD-Q2_K_XL", 8192),
    "moe": ("MoE, Q4_K", 4096),
}
SIDES = {"llama.cpp": "#9aa3ad", "pydflash": "#1f6fd0"}
LABEL, PLOT, PANEL, TOP = 140, 290, 350, 104

Times = list[tuple[float, float]]  # llama.cpp's milliseconds and ours, for each case


def panel(left: int, title: str, times: Times) -> Iterator[str]:
    yield text(left, TOP - 10, title, 'font-weight="600"')
    scale = PLOT / max(map(max, times))
    for index, both in enumerate(times):
        for place, (ms, colour) in enumerate(zip(both, SIDES.values(), strict=True)):
            y = TOP + index * (2 * BAR + GAP) + place * BAR
            yield box(left, y, ms * scale, BAR - 2, colour)
            label = f"{ms:.2f}" if ms < 100 else f"{ms:,.0f}"
            yield text(left + ms * scale + 5, y + BAR - 5, label, 'font-size="11"')


def draw(labels: list[str], panels: dict[str, Times], device: str) -> str:
    left = MARGIN + LABEL
    width, height = left + len(panels) * PANEL, TOP + len(labels) * (2 * BAR + GAP) + GAP
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="Arial, sans-serif" font-size="12" fill="{INK}">',
        box(0, 0, width, height, "#ffffff"),
        text(
            MARGIN,
            26,
            "Milliseconds through the two servers; shorter is better",
            'font-size="16" font-weight="600"',
        ),
        text(MARGIN, 45, f"Greedy and warm, on {device}"),
    ]
    for place, (side, colour) in enumerate(SIDES.items()):
        parts.append(
            box(MARGIN + 100 * place, 60, 12, 12, colour) + text(MARGIN + 100 * place + 17, 70, side)
        )
    for index, label in enumerate(labels):
        parts.append(text(left - 8, TOP + index * (2 * BAR + GAP) + BAR + 3, label, 'text-anchor="end"'))
    for index, (title, times) in enumerate(panels.items()):
        parts += panel(left + index * PANEL, title, times)
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="where a measure is there twice, the last one counts")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("docs/rounds.svg"), help="default: %(default)s"
    )
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.results.read_text(encoding="utf-8").splitlines()]
    times = {(row["case"], row["measure"]): (row["stock"], row["ours"]) for row in rows if row["ratio"]}
    drawn = [
        case
        for case, (_, size) in CASES.items()
        if {(case, "round:128"), (case, f"prompt:{size}")} <= times.keys()
    ]
    if not drawn:
        parser.error(f"{args.results} has both sides' round and prompt for none of {', '.join(CASES)}")
    sizes = " / ".join(f"{CASES[case][1]:,}" for case in drawn)
    panels = {
        "A round: draft a chain, and verify it": [times[case, "round:128"] for case in drawn],
        f"A prompt of {sizes} tokens": [times[case, f"prompt:{CASES[case][1]}"] for case in drawn],
    }
    device = " and ".join(sorted({row["device"] for row in rows if row["case"] in drawn}))
    args.output.write_text(draw([CASES[case][0] for case in drawn], panels, device), encoding="utf-8")


if __name__ == "__main__":
    main()
