"""Flags, files and standard input make one prompt, and none of them is changed or lost."""

import os
import subprocess
import sys

import pytest

from pydflash.cli import generate, prompt
from tests.cli.conftest import greedy, user

SOURCE = r'print("a\tb\n")  # C:\temp\new \xff'


def read(*words):
    return prompt.read_prompt(generate._parser().parse_args(list(map(str, words))))


@pytest.fixture
def pipe(monkeypatch):
    """Standard input is a pipe. It gets a text, and is closed."""
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "w") as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield lambda text: (writer.write(text), writer.close())


@pytest.fixture(autouse=True)
def _texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"a": "one\n", "b": "two\n", "empty": "", "source": SOURCE, "tab": r"x\ty"}.items():
        (tmp_path / name).write_text(text)


@pytest.mark.parametrize(
    ("line", "piped", "expected"),
    [
        ("-f source", "", SOURCE),
        ("", SOURCE, SOURCE),
        ("-f -", SOURCE, SOURCE),
        (r"-p a\tb -f tab", r"\n", "\\n\n\na\tb\n\nx\\ty"),
        (r"-p a\tb -f tab -e", r"\t", "\t\n\na\tb\n\nx\ty"),
        (r"-p a\tb --no-escape", "", r"a\tb"),
        ("-p Explain", "code\n", "code\n\nExplain"),
        ("-p Explain -f -", "code\n", "Explain\n\ncode"),
        ("-f b -p and -f empty -f a -p end", "", "two\n\nand\n\none\n\nend"),
        ("-p Explain -sysf -", "Be brief.", "Explain"),
        ("-p Explain -cnv", "the next turn", "Explain"),
    ],
)
def test_all_inputs_are_read_in_order_and_as_they_are(pipe, line, piped, expected):
    pipe(piped)
    assert read(*line.split()) == expected


@pytest.mark.parametrize(
    ("shell", "said", "expected"),
    [
        ('"$@"; exit', "standard input is left out", "hello\n"),
        ('set -m; cat | "$@"', "waiting for standard input", "late\n\nhello\n"),  # as an interactive shell
    ],
)
def test_a_silent_pipe_is_awaited_only_if_a_person_typed_it(shell, said, expected):
    program = """if True:
        from pydflash.cli import generate, prompt
        prompt.PIPE_SECONDS = 0
        print(prompt.read_prompt(generate._parser().parse_args(["-p", "hello"])))
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = ["bash", "-c", shell, "-", sys.executable, "-c", program]
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as process:
        assert said in process.stderr.readline()
        assert process.communicate("late")[0] == expected


def test_a_redirected_file_is_read_unless_a_loop_is_reading_it(monkeypatch):
    with open("a") as file:
        monkeypatch.setattr(sys, "stdin", file)
        os.lseek(file.fileno(), 1, os.SEEK_SET)
        assert read("-p", "hello") == "hello"
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        assert read("-p", "hello") == "one\n\nhello"


def test_the_model_gets_all_parts(ask, plain):
    messages = [{"role": "system", "content": "one\n\nBe brief."}, user(f"{SOURCE}\n\nExplain\n\ntwo")]
    result = ask("-sysf", "a", "-sys", "Be brief.", "-p", "Explain", "-f", "b", stdin=SOURCE.encode())
    assert result.out == greedy(plain, messages).text + "\n"
