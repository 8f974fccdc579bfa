"""The command as a real process: terminals, signals, pipes and locales."""

import os
import pty
import select
import signal
import subprocess
import sys
import termios

import pytest

COMMAND = [sys.executable, "-m", "pydflash"]
PATIENCE = 120
# Far more text than a pipe or a terminal holds, so the command cannot finish before the test reads it.
ENDLESS = ["-c", "100000", "--rope-scale", "32", "--grammar", 'root ::= "z"*', "--ignore-eos"]


class Terminal:
    def __init__(self, *words):
        self._master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (24, 80))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        self.process = subprocess.Popen([*COMMAND, *words], **streams, env=os.environ | {"TERM": "xterm"})
        self._unread = b""
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def type(self, text):
        os.write(self._master, text.encode())

    def read_until(self, text):
        while text.encode() not in self._unread:
            assert select.select([self._master], [], [], PATIENCE)[0], self._unread
            self._unread += os.read(self._master, 4096)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()


@pytest.fixture
def endless(pair):
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE) | {"stdin": subprocess.DEVNULL}
    with subprocess.Popen([*COMMAND, *pair, *ENDLESS, "-p", "hello"], **pipes) as process:
        try:
            assert process.stdout.read(1) == b"z"
            yield process
        finally:
            process.kill()


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(pair):
    with Terminal(*pair, *ENDLESS) as terminal:
        terminal.read_until("> ")
        for question in ("one\n", "two\n"):
            terminal.type(question)
            terminal.read_until("zzz")
            terminal.process.send_signal(signal.SIGINT)
            assert "Traceback" not in terminal.read_until("> ")
        terminal.type("\x04")
        assert terminal.process.wait(PATIENCE) == 0


def test_a_terminal_gets_colour_and_outlives_a_full_context(pair):
    with Terminal(
        *pair, "-n", "8", "--show-drafts", "--spec-mode", "chain", "--grammar", 'root ::= "z"{8}'
    ) as terminal:
        terminal.read_until("> ")
        terminal.type("x" * 300 + "\n")
        terminal.read_until("the context is full")
        terminal.read_until("> ")
        terminal.type("héllo\n")
        assert "\x1b[33mz" in terminal.read_until("8 tokens in")
        terminal.read_until("> ")
        terminal.type("/exit\n")
        assert terminal.process.wait(PATIENCE) == 0


def test_pasting_editing_and_history(pair, plain):
    def sends(keys, *, then=""):
        """How many tokens the prompt has. Keys in `then` come once the others are shown."""
        terminal.read_until("> ")
        terminal.type(keys)
        if then:
            terminal.read_until("end")
            terminal.type(then)
        terminal.read_until("; prompt: ")
        tokens = int(terminal.read_until(" tokens"))
        terminal.read_until("> ")
        terminal.type("/clear\r")
        terminal.read_until("starts over")
        return tokens

    def tokens(text):
        return len(plain.encode([{"role": "user", "content": text}]))

    with Terminal(*pair, "-n", "1") as terminal:
        block = "one\n\n\t/exit\\\nend"
        assert sends(f"\x1b[200~{block}\x1b[201~", then="\r") == tokens(block)
        assert sends("one\r\rtwo\r") == tokens("one\n\ntwo")  # a paste that the terminal does not mark
        assert sends("\x1b[A\x1b[A\r") == tokens("one\n\ntwo")  # Up, past /clear
        assert sends("xxxxabc\x01\x04\x04\x04\x04\x05\x1b\rd\r") == tokens("abc\nd")
        terminal.read_until("> ")
        terminal.type("/read no-such-file\r")
        terminal.read_until("No such file")
        assert sends("a\r") == tokens("a")


def only_the_models_are_named(stderr):
    names = [line.split(b":")[0] for line in stderr.splitlines()]
    return names == [b"device", b"target", b"kernels", b"drafter"]


def test_ctrl_c_ends_a_single_answer_quietly(endless):
    endless.send_signal(signal.SIGINT)
    assert only_the_models_are_named(endless.communicate(timeout=PATIENCE)[1])
    assert endless.returncode == 130


def test_a_closed_pipe_ends_it_quietly(endless):
    endless.stdout.close()
    assert endless.wait(PATIENCE) == 141
    assert only_the_models_are_named(endless.stderr.read())


def test_the_c_locale_reads_and_writes_utf8(pair):
    ascii_only = {"LANG": "C", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    words = [*COMMAND, *pair, "-p", "héllo", "--grammar", 'root ::= "héllo, 世界"']
    done = subprocess.run(
        words, env=os.environ | ascii_only, input=b"", capture_output=True, timeout=PATIENCE
    )
    assert done.stdout.decode() == "héllo, 世界\n", done.stderr


def test_a_warm_start_imports_nothing_that_it_does_not_need(ask, pair):
    ask("-p", "hello")
    words = [sys.executable, "-X", "importtime", *COMMAND[1:], *pair, "-p", "hello", "-n", "1", "-no-cnv"]
    report = subprocess.run(
        words, input="", capture_output=True, text=True, errors="replace", check=True
    ).stderr
    imported = {line.split("|")[-1].strip() for line in report.splitlines()}
    assert "pydflash.generation.generator" in imported
    assert not imported & {
        "torch",
        "huggingface_hub",
        "gguf",
        "fastapi",
        "prompt_toolkit",
        "tqdm",
        "asyncio",
        "pydflash.bench",
    }


def test_only_a_terminal_gets_a_bar_for_a_long_prompt(pair, ask):
    words = ["-no-cnv", "-p", "x" * 200, "-b", "16", "-n", "1"]
    with Terminal(*pair, *words) as terminal:
        shown = terminal.read_until("1 token; prompt: 200 tokens")
    assert "reading the prompt" in shown and "16/200" in shown
    assert "reading" not in ask(*words).err
