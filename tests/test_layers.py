"""Imports and includes go one way: each part uses only parts that lie below it."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "pydflash"

# From the bottom up. Parts on one line do not use each other.
PYTHON_LAYERS = [
    ["_loader", "_native", "_version", "errors"],
    ["core", "arrays"],
    ["formats"],
    ["heads"],
    ["generation", "distributed"],
    ["terminal"],
    ["server", "bench", "train"],
    ["cli"],
    ["__init__", "__main__"],
]
LEVEL = {part: level for level, parts in enumerate(PYTHON_LAYERS) for part in parts}


def imported_parts(file):
    """`__init__` stands for any name that is reached through the top of the package."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            # Even `import pydflash.x` binds the top of the package.
            yield from ("__init__" for alias in node.names if alias.name.partition(".")[0] == "pydflash")
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            top, *below = node.module.split(".")
            if top == "pydflash" and below:
                yield below[0]
            elif top == "pydflash":
                yield from (alias.name if alias.name in LEVEL else "__init__" for alias in node.names)


PARTS = [file.stem for file in PACKAGE.glob("*.py")] + [f.parent.name for f in PACKAGE.glob("*/__init__.py")]


@pytest.mark.parametrize("part", sorted(PARTS))
def test_a_part_of_the_package_imports_only_lower_ones(part):
    files = [*PACKAGE.glob(f"{part}.py"), *(PACKAGE / part).rglob("*.py")]
    used = {(file.name, other) for file in files for other in imported_parts(file) if other != part}
    assert {(name, other) for name, other in used if LEVEL[other] >= LEVEL[part]} == set()


def included(file, seen):
    """The project's own headers that a file includes, directly or not."""
    for name in re.findall(r'^#include "(.*)"', file.read_text(), re.MULTILINE):
        for header in ROOT / "native" / name, ROOT / "native" / "include" / name:
            if name not in seen and header.exists():
                seen.add(name)
                included(header, seen)
    return seen


def test_the_native_core_knows_no_head_and_nothing_above():
    headers = set()
    for file in (ROOT / "native" / "core").iterdir():
        included(file, headers)
    assert {name.partition("/")[0] for name in headers} == {"core", "kernels", "pydflash"}
    assert headers.isdisjoint({"pydflash/head.h", "pydflash/generator.h"})
