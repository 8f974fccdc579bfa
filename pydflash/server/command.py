"""The command line."""

import argparse
import os
import socket
from collections.abc import Sequence
from dataclasses import replace

from pydflash import _native, formats
from pydflash.core.hardware import devices
from pydflash.generation import Generator
from pydflash.server import listeners
from pydflash.server.settings import Settings
from pydflash.terminal import flags, values
from pydflash.terminal.console import log, version, warn
from pydflash.terminal.foreign import OF_SERVER, add_foreign_flags
from pydflash.terminal.logs import add_log_flags, logging_as_asked
from pydflash.terminal.parser import Parser

_CACHE_MIB = 8192  # or a quarter of a small machine's memory

_MAX_BODY_WITH_IMAGES = 64 << 20

_SETTINGS = """
    hosts cors_origins max_body max_queue shutdown_timeout timeout sse_ping_interval prefill_assistant
    reasoning_format reasoning_budget reasoning_budget_message slots slot_save_path path api_prefix lora
""".split()  # noqa: SIM905


def main(argv: Sequence[str] | None = None) -> int:
    """Serves until SIGTERM or Ctrl-C, and returns the exit status."""
    args = _parser().parse_args(argv)
    if args.version or args.list_devices:
        print(version() if args.version else "\n".join(f"{own.name}: {own.description}" for own in devices()))
        return 0
    # The server's modules are imported late, so that --help needs no optional package.
    from pydflash.server.request_log import UnlessFull

    with logging_as_asked(args, UnlessFull(), "uvicorn", "asyncio"):
        _serve(args)
    return 0


def _serve(args: argparse.Namespace) -> None:
    from pydflash.server.origins import is_loopback
    from pydflash.server.runner import Server

    keys = args.api_keys or _items(os.environ.get("LLAMA_API_KEY", ""))
    if args.api_keys == []:
        raise ValueError("--api-key or --api-key-file was given, but holds no key")
    own_name = os.path.basename(os.path.normpath(args.target or formats.DEFAULT_TARGET))
    name, *aliases = dict.fromkeys(args.alias or [own_name])
    settings = Settings(
        name, flags.request_options(args), aliases, api_keys=keys, **flags.given(args, _SETTINGS)
    )
    if args.cache_ram is None:
        args.cache_ram = min(_CACHE_MIB, _native.host_memory() // 4 >> 20)
    if args.n_parallel is None:
        args.n_parallel = "auto"
    # The port is taken before the models load, so that a busy one fails at once.
    with (
        listeners.listening(args.hosts, args.port, args.reuse_port) as sockets,
        flags.make_generator(args) as generator,
    ):
        settings = replace(settings, defaults=generator.defaults | settings.defaults)
        if generator.info.mmproj and args.max_body is None:
            settings = replace(settings, max_body=_MAX_BODY_WITH_IMAGES)
        _check_defaults(generator, settings)
        server = Server(generator, settings)
        for host in (each.getsockname()[0] for each in sockets if each.family != socket.AF_UNIX):
            if not keys and not is_loopback(host):
                warn(f"anyone who can reach {host} can use this server; set --api-key")
        log.info(
            "listening on %s", " and ".join(listeners.url(each) + settings.api_prefix for each in sockets)
        )
        server.run(sockets)


def _check_defaults(generator: Generator, settings: Settings) -> None:
    """A bad sampling flag should stop the server, not fail each request."""
    options = settings.defaults.copy()
    options["chat_template_kwargs"] = None
    generator.submit([0], **options).cancel()


def _parser() -> Parser:
    parser = Parser(
        prog="pydflash serve",
        description="Serve OpenAI's, Anthropic's and llama-server's routes. Sampling flags set the defaults.",
        environment=True,
    )
    parser.add_argument("--usage", action="help", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    parser.add_argument("--list-devices", action="store_true", help="show the devices and exit")
    add = parser.add_argument_group("server").add_argument
    add(
        "--host",
        dest="hosts",
        type=_items,
        default="127.0.0.1",
        metavar="HOST,...",
        help="addresses to listen on, or paths of UNIX sockets that end in .sock (default: %(default)s)",
    )
    add("--port", type=_count, default=9931, metavar="N", help="(default: %(default)s; 0 is any free one)")
    add(
        "-a",
        "--alias",
        action="extend",
        type=_items,
        metavar="NAME,...",
        help="the model's names, of which replies carry the first (default: the target's)",
    )
    add(
        "--api-key",
        dest="api_keys",
        action="extend",
        type=_items,
        metavar="KEY,...",
        help="ask clients for one of these (default: $LLAMA_API_KEY, or none)",
    )
    add(
        "--api-key-file",
        dest="api_keys",
        action="extend",
        type=_file_keys,
        metavar="FILE",
        help="the same, from a file with a key a line",
    )
    add(
        "--cors-origins",
        type=_items,
        default=(),
        metavar="URL,...",
        help="the web pages that may call the server; * is any (default: localhost, only the server's own)",
    )
    usual = f"{Settings.max_body >> 20} MiB, or {_MAX_BODY_WITH_IMAGES >> 20} with a projector"
    add("--max-body", type=_count, metavar="BYTES", help=f"the largest request (default: {usual})")
    for name, value, meaning in [
        ("max_queue", "N", "the most replies that wait for a slot"),
        ("shutdown_timeout", "S", "the seconds that replies get to finish after SIGTERM"),
    ]:
        flag, default = "--" + name.replace("_", "-"), getattr(Settings, name)
        add(flag, type=_count, default=default, metavar=value, help=f"{meaning} (default: {default})")
    add(
        "-to",
        "--timeout",
        "--send-timeout",
        type=_count,
        metavar="S",
        help=f"the seconds after which a stalled client is dropped (default: {Settings.timeout}; 0 is never)",
    )
    add("--reuse-port", action="store_true", help="share the port with other processes")
    add("--api-prefix", type=_prefix, metavar="PATH", help="put all routes below this path")
    add(
        "--kv-unified-per-slot",
        dest="n_ctx_per_slot",
        type=_count,
        metavar="N",
        help="the most tokens of one request (default: all of -c)",
    )
    add("--path", type=_folder, metavar="FOLDER", help="serve its files at /, in place of our page")
    add("--slot-save-path", type=_folder, metavar="FOLDER", help="let clients save conversations in it")
    add("--slots", action=argparse.BooleanOptionalAction, help="whether /slots answers (default: on)")
    add(
        "--sse-ping-interval",
        type=values.limit,
        metavar="S",
        help="the seconds of silence after which a stream gets a comment (default: 30; -1 is never)",
    )

    add = parser.add_argument_group("chats").add_argument
    add(
        "--prefill-assistant",
        action=argparse.BooleanOptionalAction,
        help="a reply goes on from a last message that is the assistant's (default: on)",
    )
    add(
        "--reasoning-format",
        choices=("auto", "deepseek", "deepseek-legacy", "none"),
        help="none leaves the reasoning in the content",
    )
    add("--media-path", type=_folder, metavar="FOLDER", help="let images' file: URLs name files in it")
    add("--media-allow-urls", action="store_true", help="download images' URLs from public addresses")
    add("--media-allow-private-urls", action="store_true", help="and from any other, this machine's too")
    add_log_flags(parser)
    flags.add_model_flags(parser)
    flags.add_sampling_flags(parser)
    add_foreign_flags(parser, OF_SERVER)
    return parser


def _count(value: str) -> int:
    if not value.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {value!r}")
    return int(value)


def _prefix(value: str) -> str:
    if value and not value.startswith("/"):
        raise argparse.ArgumentTypeError(f"expected a path such as /llama, not {value!r}")
    return value.rstrip("/")


def _folder(value: str) -> str:
    if not os.path.isdir(value):
        raise argparse.ArgumentTypeError(f"{value} is not a folder")
    return value


def _items(value: str) -> list[str]:
    return [item for item in map(str.strip, value.split(",")) if item]


def _file_keys(path: str) -> list[str]:
    lines = map(str.strip, values.file_text(path).splitlines())
    return [line for line in lines if line and not line.startswith("#")]
