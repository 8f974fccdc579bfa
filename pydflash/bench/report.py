"""How the benchmarks print tables and errors."""

from collections.abc import Sequence


def table(cells: Sequence[Sequence[str]]) -> str:
    """An aligned Markdown table, whose first row is its header."""
    widths = [max(2, *map(len, column)) for column in zip(*cells, strict=True)]
    rows = [cells[0], ["-" * (width - 1) + ":" for width in widths], *cells[1:]]
    return "\n".join("| " + " | ".join(map(str.rjust, row, widths)) + " |" for row in rows)


def describe(error: BaseException) -> str:
    """An error and its causes on one line. A failure in a CUDA graph's capture is hidden by a later one."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return f"{describe(error.__context__)}; then {text}" if error.__context__ else text
