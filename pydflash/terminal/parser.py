"""A command line that is read as llama.cpp reads its own."""

import argparse
import difflib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from typing import Any, NoReturn, Protocol

from pydflash.terminal.environment import from_environment

# Before Python 3.13, argparse drops the value "--". So it is passed as this, which no real argument can be.
_DASHES = "--\0"


class Group(Protocol):
    """A parser, or any group of its flags."""

    @property
    def add_argument(self) -> Callable[..., argparse.Action]: ...


class Parser(argparse.ArgumentParser):
    """Takes whole flags only, and whatever follows a flag as its value. An error is one line.

    Plain argparse would read llama.cpp's `-mg 1` as `-m g`, and `-r ---` as two flags.
    """

    def __init__(self, *, environment: bool = False, **options: Any) -> None:
        """With `environment`, LLAMA_ARG_* variables set what the command line does not."""
        self._environment = environment
        self._variables: dict[str, str] = {}
        self.flags: dict[str, argparse.Action] = {}
        """Every spelling of every flag, whichever group it was added to."""
        self._has_commands = False
        layout = partial(argparse.RawDescriptionHelpFormatter, max_help_position=36)
        self._record_flags_of(self)
        super().__init__(**{"formatter_class": layout, **options, "allow_abbrev": False})

    def add_subparsers(self, **options: Any) -> Any:
        self._has_commands = True
        return super().add_subparsers(**options)

    def add_argument_group(self, *args: Any, **options: Any) -> Any:
        return self._record_flags_of(super().add_argument_group(*args, **options))

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        # A subcommand's parser is given the words after its name, and knows their flags.
        words = words if self._has_commands else list(self._joined(words))
        return super().parse_known_args([*self._implied_by_environment(words), *words], namespace)

    def error(self, message: str) -> NoReturn:
        line = " ".join(message.splitlines()).replace(repr(_DASHES), "'--'")
        for flag, variable in self._variables.items():
            if re.search(rf"{re.escape(flag)}(?![\w-])", line):
                line += f" (set by {variable})"
        self.exit(2, f"{self.prog}: error: {line}\n")

    def _record_flags_of(self, group: Any) -> Any:
        """argparse has no public list of a parser's flags, so the calls that add them are wrapped."""
        add_argument, add_exclusive_group = group.add_argument, group.add_mutually_exclusive_group

        def add_and_record(*names: str, **options: Any) -> argparse.Action:
            action: argparse.Action = add_argument(*names, **options)
            self.flags |= dict.fromkeys(action.option_strings, action)
            if action.option_strings and action.nargs != 0:
                action.type = _restoring_dashes(options.get("type", str))
            return action

        group.add_argument = add_and_record
        group.add_mutually_exclusive_group = lambda **options: self._record_flags_of(
            add_exclusive_group(**options)
        )
        return group

    def _joined(self, words: list[str]) -> Iterator[str]:
        """Writes each flag and its value as one word, `flag=value`, which argparse cannot misread."""
        rest = iter(words)
        for word in rest:
            if word == "--":
                yield from (word, *rest)
            elif word == "-" or not word.startswith("-") or word[1].isdigit():
                yield word
            else:
                flag, equals, value = word.partition("=")
                flag = flag.replace("_", "-") if flag.startswith("--") else flag
                takes_one_value = self._action(flag).nargs is None
                if takes_one_value and not equals and (following := next(rest, None)) is not None:
                    equals, value = "=", following
                yield flag + equals + (_DASHES if value == "--" else value)

    def _implied_by_environment(self, words: list[str]) -> Iterator[str]:
        named = (word.partition("=")[0] for word in words)
        given = {self.flags[flag].dest for flag in named if flag in self.flags}
        try:
            for variable, word in from_environment(self.flags) if self._environment else ():
                if self.flags[flag := word.partition("=")[0]].dest not in given:
                    self._variables[flag] = variable
                    yield word
        except ValueError as error:
            self.error(str(error))

    def _action(self, flag: str) -> argparse.Action:
        if flag not in self.flags:
            shown = [name for name, action in self.flags.items() if action.help != argparse.SUPPRESS]
            near = difflib.get_close_matches(flag, shown, 1, 0.75)
            self.error(f"there is no flag {flag}; " + (f"did you mean {near[0]}?" if near else "see --help"))
        return self.flags[flag]


def flag_adder(group: Group) -> Callable[..., None]:
    def add(
        names: str, dest: str, type: Callable[[str], Any], value: str, help: str, *, bare: bool = False
    ) -> None:
        """A `bare` flag may come without its value, which then is "on"."""
        more: dict[str, Any] = {"nargs": "?", "const": True} if bare else {}
        group.add_argument(*names.split(), dest=dest, type=type, metavar=value, help=help, **more)

    return add


def _restoring_dashes(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    @wraps(convert, updated=())  # argparse's errors name the type.
    def converted(value: str) -> Any:
        return convert("--" if value == _DASHES else value)

    return converted
