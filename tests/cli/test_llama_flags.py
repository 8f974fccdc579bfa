"""Every flag and variable of the pinned llama-server and llama-cli, read from its source."""

import re

import pytest

import pydflash
from pydflash.cli import generate
from pydflash.server import command
from pydflash.terminal.environment import from_environment
from tests.cli.conftest import SMALL, greedy, user
from tests.server.models import TEMPLATES
from tests.support import targets
from tests.support.llama_source import LLAMA_SOURCE

PARSERS = {"CLI": generate._parser, "SERVER": command._parser}


def their_options(program):
    """Each one's flags, those that turn it off, whether it takes a value, and its variable."""
    file = LLAMA_SOURCE / "common" / "arg.cpp"
    source = file.read_text() if file.exists() else pytest.skip("needs the pinned llama.cpp source")
    for option in re.sub(r"(?m)^\s*//.*", "", source).split("add_opt(common_arg(")[1:]:
        only, never = (
            re.search(rf"set_{kind}\((.*?)\)", option, re.DOTALL) for kind in ("examples", "excludes")
        )
        names = rf"EXAMPLE_({program}|COMMON)\b|mmproj_examples"
        if (only and not re.search(names, only[1])) or (never and re.search(names, never[1])):
            continue
        on, off = re.match(r"\s*\{(.*?)\},\s*(?:\{(.*?)\})?", option, re.DOTALL).groups("")
        handler = re.search(r"\]\s*\(\s*common_params\s*&(.*?)\)", option)[1]
        variable = re.search(r'set_env\("(LLAMA_ARG_\w+)"', option)
        takes_value = "," in handler and not off
        yield re.findall('"(.*?)"', on), re.findall('"(.*?)"', off), takes_value, variable and variable[1]


@pytest.mark.parametrize("program", PARSERS)
def test_every_flag_is_known_and_takes_the_same_values(program):
    ours, options = PARSERS[program]().flags, list(their_options(program))
    assert len(options) > 200
    theirs = {flag: takes_value for on, off, takes_value, _ in options for flag in on + off}
    assert {flag: ours[flag].nargs != 0 if flag in ours else None for flag in theirs} == theirs


@pytest.mark.parametrize("program", PARSERS)
def test_every_variable_stands_for_its_flag(program, monkeypatch):
    ours = PARSERS[program]().flags
    for on, off, takes_value, variable in their_options(program):
        cases = [(variable, "1", on), (variable, "0", on if takes_value else off)] if variable else []
        cases += [(variable.replace("ARG_", "ARG_NO_"), "1", off)] if variable and off else []
        for name, value, flags in cases:
            with monkeypatch.context() as patch:
                patch.setenv(name, value)
                words = [word for _, word in from_environment(ours)]
            expected = [f"{flag}={value}" if takes_value else flag for flag in flags]
            assert len(words) == bool(flags) and set(words) <= set(expected), (name, value)


@pytest.mark.parametrize("program", PARSERS)
def test_an_empty_variable_is_unset(program, monkeypatch):
    for *_, variable in their_options(program):
        if variable:
            monkeypatch.setenv(variable, "")
            monkeypatch.setenv(variable.replace("ARG_", "ARG_NO_"), "")
    assert list(from_environment(PARSERS[program]().flags)) == []


def test_the_command_line_wins_over_variables(run, ask, files, plain, monkeypatch):
    for name, value in {"MODEL": files.bare, "N_PREDICT": 5, "TOP_K": 1, "PORT": 1, "MLOCK": 0}.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", str(value))
    assert run("-p", "hi", "-dev", "none").out == greedy(plain, "hi", max_tokens=5).text + "\n"
    assert ask("-p", "hi").out == greedy(plain, [user("hi")]).text + "\n"


@pytest.mark.parametrize(("name", "value"), [("CTX_SIZE", "many"), ("CPU_MOE", "perhaps"), ("RPC", "host")])
def test_a_bad_variable_is_named(run, monkeypatch, name, value):
    monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    assert f"LLAMA_ARG_{name}" in run("-p", "hi").error(status=2)


def test_without_a_size_the_context_is_the_models_own(run, tmp_path):
    file = targets.tiny(context=5000).save(tmp_path / "target.gguf")
    for flags in [], ["--fit", "off"]:
        assert "context 5000" in run("-m", file, "-p", "a", "-n", 1, *flags).err
    assert pydflash.Generator(file).info.n_ctx == pydflash.formats.fit(file).n_ctx == 5000


def test_python_and_the_command_take_the_files_sampling_settings(run, plain, tmp_path):
    target = targets.tiny()
    target.metadata["general.sampling.top_k"] = 1
    file, options = target.save(tmp_path / "target.gguf"), {"seed": 1, "max_tokens": 16}
    best, sampled = greedy(plain, "a").text, plain.generate("a", **options).text
    assert best != sampled
    assert run("-m", file, *SMALL, "-no-cnv", "-p", "a", "-s", 1, "-n", 16).out == best + "\n"
    with pydflash.Generator(file, device="cpu", n_threads=1) as generator:
        texts = [generator.generate("a", **options, top_k=top_k).text for top_k in (None, 40)]
    assert texts == [best, sampled]


def test_a_context_that_shifts_is_never_full(ask):
    line = ["-p", "a", "-c", 32, "--context-shift", "--ignore-eos", "-n"]
    assert "100 tokens" in (err := ask(*line, 100).err) and "is full" not in err
    assert "is full" in ask(*line, -2).err


def test_a_reasoning_budget_ends_the_reasoning(ask):
    budget = ["--reasoning-budget", 0, "--reasoning-budget-message", "Enough."]
    assert re.match(
        r"Enough\.\n?</think>", ask("-p", "a", "--chat-template", TEMPLATES["tagged"], *budget, "-n", 30).out
    )
