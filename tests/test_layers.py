"""Imports and includes go one way: each part uses only parts that lie below it."""

import ast
import re
from pathlib import Path

import pytest

from tests.support.llama_source import LLAMA_SOURCE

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


NATIVE = ROOT / "native"
NATIVE_LAYERS = [
    "include",
    "core",
    "text",
    "kernels",
    "runtime",
    "graph",
    "compile",
    "llama",
    "sampling",
    "tree",
    "heads",
    "speculation",
    "engine",
    "bindings",
]
NATIVE_FOLDERS = sorted(folder.name for folder in NATIVE.iterdir() if folder.is_dir())


def includes(folder):
    """Each file of a native folder, with each header that it names."""
    files = [file for file in (NATIVE / folder).rglob("*") if file.suffix in (".h", ".cpp", ".cu", ".cuh")]
    pattern = re.compile(r'^#\s*include ["<](.*?)[">]', re.MULTILINE)
    return [(file.name, header) for file in files for header in pattern.findall(file.read_text())]


@pytest.mark.parametrize("folder", NATIVE_FOLDERS)
def test_a_native_folder_includes_only_lower_ones(folder):
    higher = NATIVE_LAYERS[NATIVE_LAYERS.index(folder) + 1 :]
    if folder in ("tree", "heads"):  # They are a library of their own, which runs no model.
        higher += ["graph", "compile", "llama", "sampling"]
    assert [(file, header) for file, header in includes(folder) if header.partition("/")[0] in higher] == []


def test_only_one_folder_sees_llama_cpps_private_headers():
    if not LLAMA_SOURCE.is_dir():
        pytest.skip("needs the pinned llama.cpp source")

    def is_private(header):
        # ggml-common.h lays out the quantised blocks, which the file format fixes.
        places = (LLAMA_SOURCE / part / header for part in ("src", "common", "ggml/src"))
        return header != "ggml-common.h" and any(place.is_file() for place in places)

    users = {folder for folder in NATIVE_FOLDERS for _, header in includes(folder) if is_private(header)}
    assert users == {"llama"}
