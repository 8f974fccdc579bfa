"""`pydflash` itself: answers a prompt, or chats."""

import argparse
from collections.abc import Sequence

from pydflash import _native
from pydflash.cli import info
from pydflash.cli.answer import Answerer
from pydflash.cli.chat import Chat
from pydflash.cli.drafts import COLOURS, MARKS, has_colour
from pydflash.cli.images import image_names, read_image, require_projector, user_message
from pydflash.cli.prompt import add_prompt_flags, read_prompt, system_messages
from pydflash.generation import Generator, Options
from pydflash.generation.chat.prompt import ChatPrompt
from pydflash.generation.chat.request import ChatInputs
from pydflash.terminal import values
from pydflash.terminal.console import StandardError, version
from pydflash.terminal.flags import add_model_flags, add_sampling_flags, make_generator, request_options
from pydflash.terminal.foreign import OF_CLI, add_foreign_flags
from pydflash.terminal.logs import add_log_flags, logging_as_asked
from pydflash.terminal.parser import Parser, flag_adder

_USAGE = """\
pydflash [-m TARGET] [-md DRAFTER] [-p PROMPT] [flags]
       pydflash serve | bench | convert | train | info [--help]"""

_DESCRIPTION = """\
Generates what the target alone would, in fewer passes. The flags are llama.cpp's.
With no model, a small default pair is used. With no prompt, it is a chat."""

_COMMANDS = """\
commands:
  serve      answer requests over HTTP
  bench      measure the heads and generation on this machine
  convert    write a drafter or a target as a GGUF file
  train      train a drafter for a model
  info       describe this build, a model, or a pair of models"""


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    args, stray = parser.parse_known_args(argv)
    if stray:
        parser.error(f"{stray[0]!r} is no command, and follows no flag; a prompt goes after -p, in quotes")
    if args.version:
        print(version())
        return 0
    if args.list_devices:
        return info.main([])
    if args.logprobs is not None and not args.json:
        parser.error("--logprobs needs --json")

    options = request_options(args)
    needs_template = args.conversation or args.system is not None or "chat_template_kwargs" in options
    if needs_template and args.conversation is False:
        parser.error(
            "a system prompt and the template's variables need the chat template, which -no-cnv turns off"
        )
    prompt = read_prompt(args)
    chatting = prompt is None or (args.conversation and not args.single_turn)
    if chatting and args.conversation is False:
        parser.error("-no-cnv needs a prompt: -p, -f, or standard input")
    if args.images and args.conversation is False:
        parser.error("--image needs the chat template, which -no-cnv turns off")
    images = [read_image(name) for name in args.images]
    if not images and not chatting and args.mmproj is None:
        args.mmproj = False  # It would only take time and memory.

    with logging_as_asked(args, StandardError()), make_generator(args) as generator:
        if images:
            require_projector(generator.info)
        # A model with no template continues a lone prompt. Whatever needs a template gets ChatML.
        as_chat = args.conversation is not False and (
            generator.info.has_chat_template or chatting or needs_template or images
        )
        if as_chat and args.reasoning_budget not in (None, -1):
            options["markup"] = _reasoning_markup(generator, options, args)
        styles = (COLOURS if has_colour(args.color) else MARKS) if args.show_drafts else None
        answerer = Answerer(generator, options, as_json=args.json, styles=styles)
        system = system_messages(args)
        if prompt is None or chatting:
            Chat(answerer, system, images).run(prompt, args.single_turn)
        elif as_chat:
            answerer.answer([*system, user_message(prompt, images)])
        else:
            answerer.answer(prompt)
    return 0


def _reasoning_markup(generator: Generator, options: Options, args: argparse.Namespace) -> _native.Markup:
    """The reasoning's tags are the same in every turn, so any question shows them."""
    question = ChatInputs([{"role": "user", "content": "?"}], (), options.get("chat_template_kwargs") or {})
    return ChatPrompt(generator.tokenizer, question).markup(
        args.reasoning_budget, args.reasoning_budget_message or ""
    )


def _parser() -> Parser:
    parser = Parser(
        prog="pydflash", usage=_USAGE, description=f"{_DESCRIPTION}\n\n{_COMMANDS}", environment=True
    )
    parser.add_argument("--usage", action="help", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    parser.add_argument(
        "--list-devices", action="store_true", help="show the build and its devices, and exit"
    )

    group = parser.add_argument_group("prompt")
    add_prompt_flags(group)
    group.add_argument(
        "--image",
        dest="images",
        action="extend",
        default=[],
        type=image_names,
        metavar="FILE,...",
        help="goes in front of the prompt, or of a chat's first message",
    )
    for names, value, help in (
        (
            "-cnv --conversation",
            True,
            "go on chatting after the prompt, and take a turn from each line of a pipe",
        ),
        ("-no-cnv --no-conversation", False, "continue the prompt as it is, without the chat template"),
    ):
        group.add_argument(*names.split(), dest="conversation", action="store_const", const=value, help=help)
    group.add_argument("-st", "--single-turn", action="store_true", help="end a chat after one answer")

    group = parser.add_argument_group("output")
    either = group.add_mutually_exclusive_group()
    either.add_argument(
        "--json", action="store_true", help="print one object: text, tokens, finish_reason, stats"
    )
    either.add_argument(
        "--show-drafts", action="store_true", help="mark accepted, rejected and corrected tokens"
    )
    flag_adder(group)("-co --color", "color", values.switch, "on|off|auto", "mark them in colour", bare=True)

    add_log_flags(parser)
    add_model_flags(parser)
    add_sampling_flags(parser)
    add_foreign_flags(parser, OF_CLI)
    return parser
