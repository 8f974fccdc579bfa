"""A command line that is read as llama.cpp reads its own."""

import argparse
import difflib
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    """Takes whole flags only, and whatever follows a flag as its value. An error is one line.

    Plain argparse would read llama.cpp's `-mg 1` as `-m g`, and `-r ---` as two flags.
    """

    def __init__(self, **options: Any) -> None:
        layout = partial(argparse.RawDescriptionHelpFormatter, max_help_position=36)
        super().__init__(**{"formatter_class": layout, **options, "allow_abbrev": False})

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        # A subcommand's parser is given the words after its name, and knows their flags.
        return super().parse_known_args(words if self._subparsers else list(self._joined(words)), namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {' '.join(message.splitlines())}\n")

    def _joined(self, words: list[str]) -> Iterator[str]:
        """The words, with each flag and its value made one."""
        rest = iter(words)
        for word in rest:
            if word == "--":
                yield from (word, *rest)
            elif word == "-" or not word.startswith("-") or word[1].isdigit():
                yield word
            else:
                flag, equals, value = word.partition("=")
                flag = flag.replace("_", "-") if flag.startswith("--") else flag
                if (
                    self._action(flag).nargs is None
                    and not equals
                    and (following := next(rest, None)) is not None
                ):
                    equals, value = "=", following
                yield flag + equals + value

    def _action(self, flag: str) -> argparse.Action:
        actions = self._option_string_actions
        if flag not in actions:
            shown = [name for name, action in actions.items() if action.help != argparse.SUPPRESS]
            near = difflib.get_close_matches(flag, shown, 1, 0.75)
            self.error(f"there is no flag {flag}; " + (f"did you mean {near[0]}?" if near else "see --help"))
        return actions[flag]

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        if action.option_strings and arg_strings == ["--"]:  # Before Python 3.13, argparse drops this value.
            value = self._get_value(action, "--")
            self._check_value(action, value)
            return value
        return super()._get_values(action, arg_strings)
