"""The command line."""

import argparse
import ipaddress
import os
import socket
from collections.abc import Sequence
from dataclasses import replace

from pydflash import _native, formats
from pydflash.core.hardware import devices
from pydflash.generation import Generator
from pydflash.server.settings import Settings
from pydflash.terminal import flags, values
from pydflash.terminal.console import note, version, warn
from pydflash.terminal.foreign import OF_SERVER, add_foreign_flags
from pydflash.terminal.parser import Parser

_CACHE_MIB = 8192  # or a quarter of a small machine's memory

_OPTIONAL_SETTINGS = """
    sse_ping_interval prefill_assistant reasoning_format reasoning_budget reasoning_budget_message
    slots path api_prefix lora
""".split()  # noqa: SIM905


def main(argv: Sequence[str] | None = None) -> int:
    """Serves until SIGTERM or Ctrl-C, and returns the exit status."""
    args = _parser().parse_args(argv)
    if args.version or args.list_devices:
        print(version() if args.version else "\n".join(f"{own.name}: {own.description}" for own in devices()))
        return 0
    from pydflash.server.runner import Server  # here, so that --help needs no optional package

    keys = args.api_keys or _items(os.environ.get("LLAMA_API_KEY", ""))
    if args.api_keys == []:
        raise ValueError("--api-key or --api-key-file was given, but holds no key")
    settings = Settings(
        args.alias or os.path.basename(os.path.normpath(args.target or formats.DEFAULT_TARGET)),
        flags.request_options(args),
        keys,
        args.cors_origins,
        args.max_body,
        args.max_queue,
        args.shutdown_timeout,
        args.send_timeout,
        **flags.given(args, _OPTIONAL_SETTINGS),
    )
    if args.cache_ram is None:
        args.cache_ram = min(_CACHE_MIB, _native.host_memory() // 4 >> 20)
    args.n_ctx = args.slot_context or args.n_ctx
    with _listen(args.host, args.port, args.reuse_port) as listener, flags.make_generator(args) as generator:
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        # The folder's pages may call the server that they came from.
        own_origins = [url, f"http://localhost:{port}", f"http://127.0.0.1:{port}"] if settings.path else []
        settings = replace(
            settings,
            defaults=flags.with_file_defaults(generator, settings.defaults),
            cors_origins=[*settings.cors_origins, *own_origins],
        )
        _check_defaults(generator, settings)
        server = Server(generator, settings)
        if not keys and not ipaddress.ip_address(host).is_loopback:
            warn(f"anyone who can reach {host} can use this server; set --api-key")
        note(f"listening on {url}{settings.api_prefix}")
        server.run([listener])
    return 0


def _listen(host: str, port: int, reuse_port: bool) -> socket.socket:
    """The port is taken before the models load, so that a busy one fails at once."""
    if port > 65535:
        raise ValueError(f"--port must be at most 65535, not {port}")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, reuse_port=reuse_port
        )
    except OSError as error:
        raise OSError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio leaves a given socket as it is
    return listener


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
    parser.set_defaults(n_ctx="auto")
    parser.add_argument("--usage", action="help", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    parser.add_argument("--list-devices", action="store_true", help="show the devices and exit")
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_count, default=8080, metavar="N", help="(default: %(default)s; 0 is any free one)")
    add("-a", "--alias", metavar="NAME", help="the model's name in replies (default: the target's)")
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
        help="the web pages that may call the server; * is any (default: none)",
    )
    for name, value, meaning in [
        ("max_body", "BYTES", "the largest request"),
        ("max_queue", "N", "the most replies that wait for a lane"),
        ("shutdown_timeout", "S", "the seconds that replies get to finish after SIGTERM"),
        ("send_timeout", "S", "the seconds after which a client that reads nothing is dropped; 0 is never"),
    ]:
        flag, default = "--" + name.replace("_", "-"), getattr(Settings, name)
        add(flag, type=_count, default=default, metavar=value, help=f"{meaning} (default: {default})")
    add("-to", "--timeout", dest="send_timeout", type=_count, metavar="S", help="the same")
    add("--reuse-port", action="store_true", help="share the port with other processes")
    add("--api-prefix", type=_prefix, metavar="PATH", help="put all routes below this path")
    add("--kv-unified-per-slot", dest="slot_context", type=_count, metavar="N", help="in place of -c")
    add("--path", type=_folder, metavar="FOLDER", help="serve its files at /, in place of our page")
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
        help="a reply goes on from a last message that is the assistant's (default: off)",
    )
    add(
        "--reasoning-format",
        choices=("auto", "deepseek", "deepseek-legacy", "none"),
        help="none leaves the reasoning in the content",
    )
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
