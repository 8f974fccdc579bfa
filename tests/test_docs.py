"""The manual's Python examples run, and its links lead somewhere."""

import ast
import re
from pathlib import Path

import pytest

import pydflash
from pydflash import formats
from tests.support import drafters, targets, vision

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def examples(page):
    """A block that starts with an import begins an example, and the blocks after it continue that one."""
    text, found = page.read_text(), {}
    for block in FENCED.finditer(text):
        if block[1] != "python":
            continue
        line = text.count("\n", 0, block.start(2))
        if not found or block[2].startswith(("import ", "from ")):
            first = line + 1
        found[first] = (source := found.get(first, "")) + "\n" * (line - source.count("\n")) + block[2]
    return [pytest.param(page, source, id=f"{page.name}:{line}") for line, source in found.items()]


def imported_packages(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def models(tmp_path, monkeypatch):
    """Tiny models under the names that the manual uses. Of the hub's, only the default target is fetched."""
    monkeypatch.chdir(tmp_path)
    targets.tiny().save("target.gguf")
    drafters.dflash2().save("path/to/drafter")
    formats.convert("path/to/drafter", "draft.gguf")
    vision.qwen_projector().save("mmproj.gguf")
    drafters.arctic().save("path/to/arctic")

    def find(name, kinds, real=formats.hub.find):
        if name != formats.DEFAULT_TARGET:
            pytest.skip(f"needs the model {name}")
        try:
            if not (model := real(name, kinds)).downloaded:
                formats.hub.download(model)
            return real(name, kinds)
        except FileNotFoundError as error:
            pytest.skip(f"needs the default target: {error}")

    monkeypatch.setattr(formats.hub, "find", find)


@pytest.mark.usefixtures("models")
@pytest.mark.filterwarnings("ignore::pydflash.DraftWarning")
@pytest.mark.parametrize(("page", "source"), [example for page in PAGES for example in examples(page)])
def test_an_example_runs(page, source, request, monkeypatch):
    if re.search(r"https?://", source):
        pytest.skip("needs a server")
    if '"cuda' in source:
        request.getfixturevalue("gpu")
        if "torch" in imported_packages(source) and not pytest.importorskip("torch").cuda.is_available():
            pytest.skip("needs PyTorch for CUDA")
    if "path/to/" in source:
        request.getfixturevalue("private_cache")
    if "pydflash.train" in source:
        pytest.importorskip("torch")
    for package in imported_packages(source):
        pytest.importorskip(package)
    for name, value in ONE_RANK.items():
        monkeypatch.setenv(name, value)
    exec(compile(source, page, "exec"), {"pydflash": pydflash})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        file, _, anchor = link.partition("#")
        linked = page.parent / file if file else page
        assert linked.exists(), link
        assert not anchor or anchor in anchors(linked), link


def test_nothing_tells_users_to_install_pydflash_from_an_index():
    """No index has the package, so such a command would fail, or install a stranger's."""
    files = [*PAGES, *(file for part in ("pydflash", "examples") for file in (ROOT / part).rglob("*.py"))]
    assert [file for file in files if re.search(r"pip install \W?pydflash", file.read_text())] == []
