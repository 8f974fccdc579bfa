"""Programs and command lines that were written for version 0.1 still work."""

import importlib
import inspect
import pickle
import tomllib
from inspect import Parameter
from pathlib import Path

import pytest

import pydflash
from pydflash.cli import main
from pydflash.terminal.parser import Parser

HERE = Path(__file__).parent
NAMES = [line.split(":", 1) for line in (HERE / "names.txt").read_text().splitlines()]
FLAGS = tomllib.loads((HERE / "flags.toml").read_text())
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def broken_calls(released, today):
    """The parameters by which a call that suited the `released` signature could fail, or change meaning."""
    positions = list(today.parameters)
    for position, old in enumerate(released.parameters.values()):
        new = today.parameters.get(old.name)
        if (
            new is None
            or new.kind
            not in (old.kind, old.kind if old.kind in VARIADIC else Parameter.POSITIONAL_OR_KEYWORD)
            or (old.kind < Parameter.KEYWORD_ONLY and positions.index(old.name) != position)
            or (old.default is not old.empty and new.default != old.default)
        ):
            yield old.name
    for new in today.parameters.values():
        if new.name not in released.parameters and new.default is new.empty and new.kind not in VARIADIC:
            yield new.name


def signature(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None"))


@pytest.mark.parametrize(
    ("today", "broken"),
    [
        ("a, b=1, c=2, *, d=3, e=4", []),
        ("a, *, b=1, c=2", ["b"]),
        ("x, b=1, *, c=2", ["a", "x"]),
        ("a, x=0, b=1, *, c=2", ["b"]),
        ("a, b=0, *, c", ["b", "c"]),
    ],
)
def test_what_counts_as_a_broken_signature(today, broken):
    assert list(broken_calls(signature("a, b=1, *, c=2"), signature(today))) == broken


@pytest.mark.parametrize("module_name", dict.fromkeys(module for module, _ in NAMES))
def test_a_module_keeps_its_names_and_signatures(module_name):
    if module_name == "pydflash.distributed":
        pytest.importorskip("torch")
    module = importlib.import_module(module_name)
    for line in (line for owner, line in NAMES if owner == module_name):
        path, called, parameters = line.partition("(")
        name, _, member = path.partition(".")
        found = getattr(module, name)
        if member and member in getattr(found, "__annotations__", {}):
            continue  # a field
        found = getattr(found, member) if member else found
        if called:
            assert list(broken_calls(signature(parameters[:-1]), inspect.signature(found))) == [], line


def test_a_moved_module_is_an_attribute_of_the_package_too():
    assert pydflash.selector.Selector is pydflash.Selector
    with pytest.raises(AttributeError, match="selectors"):
        _ = pydflash.selectors


def test_a_pickle_finds_its_class():
    saved = b"cpydflash.results\nTokenLogprobs\n(I1\nF-0.5\n(ltR."
    loaded = pickle.loads(saved)
    assert (type(loaded), loaded) == (pydflash.TokenLogprobs, (1, -0.5, []))


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command, monkeypatch):
    asked = []
    monkeypatch.setattr(Parser, "print_help", lambda parser: asked.append(parser))
    assert main([*command.split()[1:], "--help"]) == 0
    [parser] = asked
    values = {None: "one", 0: "none", "?": "optional", "+": "many"}
    today = {(flag, values[action.nargs]) for flag, action in parser.flags.items()}
    assert {(flag, takes) for takes, flags in FLAGS[command].items() for flag in flags.split()} <= today
