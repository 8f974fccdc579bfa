import re

import pytest

import pydflash
from pydflash.cli.drafts import COLOURS, MARKS, DraftView

PROMPT = [1]


@pytest.fixture(scope="module")
def marked(files):
    """Shows a text that a grammar forces byte by byte, drafted from a list of guesses."""
    guesses = []
    generator = pydflash.Generator(
        files.target, lambda *_: guesses.pop(0) if guesses else [], device="cpu", n_threads=1, n_ctx=256
    )

    def marked(text, *drafts, styles=MARKS, **options):
        guesses[:] = [list(draft) if isinstance(draft, bytes) else draft for draft in drafts]
        view = DraftView(generator.token_bytes, styles)
        options = {"speculation": "chain", "grammar": f'root ::= "{text}"', **options}
        return [view.show(chunk) for chunk in generator.stream(PROMPT, **options)]

    with generator:
        yield marked


def test_each_round_shows_what_was_accepted_rejected_and_corrected(marked):
    shown = marked("0123456789", b"12x\ny", b"45", b"z")
    assert shown == ["0", r"[12]{-x\ny-}{+3+}", "[45]6", "{-z-}{+7+}", "8", "9", ""]


def test_a_tree_shows_the_branch_that_went_on_from_the_accepted_tokens(marked):
    tree = (list(b"a1bcde"), [-1, -1, 0, 1, 1, 3])
    assert marked("012", tree, speculation="tree")[1] == "[1]{-ce-}{+2+}"


def test_a_character_that_rounds_split_is_shown_whole(marked):
    assert "".join(marked("0€1", "€".encode()[:1], "€1".encode()[2:])) == "0[€1]"


def test_text_that_waits_for_a_stop_string_keeps_its_marks(marked):
    assert marked("01234", b"12x", stop="234!")[:2] == ["0", "[1]"]
    assert "".join(marked("01234", b"12x", stop="234!")) == "0[1][2]{-x-}{+3+}4"
    assert "".join(marked("01234", b"12x", stop="23")) == "0[1]"


def test_colours_replace_the_marks(marked):
    assert marked("012", b"1x", styles=COLOURS)[1] == "\x1b[32m1\x1b[0m\x1b[31;9mx\x1b[0m\x1b[33m2\x1b[0m"


@pytest.mark.parametrize("mode", ["chain", "tree"])
def test_without_the_rejected_tokens_it_is_the_text(ask, mode):
    words = ("-p", "hello", "-n", 64, "--spec-mode", mode)
    coloured = ask(*words, "--show-drafts", "--color").out
    kept, rejected = re.subn("\x1b\\[31;9m.*?\x1b\\[0m", "", coloured)
    assert rejected > 0
    assert re.sub("\x1b\\[(0|32|33)m", "", kept) == ask(*words).out


def test_a_pipe_gets_marks_and_a_legend(ask):
    result = ask("-p", "hello", "--spec-mode", "chain", "--show-drafts")
    assert "-}{+" in result.out and "\x1b[31" not in result.out
    assert "drafts:  [accepted] {-rejected-} {+corrected+}" in result.err
