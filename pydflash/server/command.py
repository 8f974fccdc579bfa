"""The command line."""

import argparse
import ipaddress
import os
import socket
from collections.abc import Sequence

from pydflash import formats
from pydflash.generation import Generator
from pydflash.server.settings import Settings
from pydflash.terminal import flags, values
from pydflash.terminal.console import note, warn
from pydflash.terminal.parser import Parser


def main(argv: Sequence[str] | None = None) -> int:
    """Serves until SIGTERM or Ctrl-C, and returns the exit status."""
    args = _parser().parse_args(argv)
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
    )
    with _listen(args.host, args.port) as listener, flags.make_generator(args) as generator:
        _check_defaults(generator, settings)
        server = Server(generator, settings)
        host, port = listener.getsockname()[:2]
        if not keys and not ipaddress.ip_address(host).is_loopback:
            warn(f"anyone who can reach {host} can use this server; set --api-key")
        note(f"listening on http://{f'[{host}]' if ':' in host else host}:{port}")
        server.run([listener])
    return 0


def _listen(host: str, port: int) -> socket.socket:
    """The port is taken before the models load, so that a busy one fails at once."""
    if port > 65535:
        raise ValueError(f"--port must be at most 65535, not {port}")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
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
        description="Serve OpenAI's routes and llama-server's. Sampling flags are the requests' defaults.",
    )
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
    for flag in (
        "--metrics",
        "-cb",
        "--cont-batching",
        "--no-webui",
    ):  # llama-server's, for what is so anyway
        add(flag, action="store_true", help=argparse.SUPPRESS)
    flags.add_model_flags(parser)
    flags.add_sampling_flags(parser)
    return parser


def _count(value: str) -> int:
    if not value.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {value!r}")
    return int(value)


def _items(value: str) -> list[str]:
    return [item for item in map(str.strip, value.split(",")) if item]


def _file_keys(path: str) -> list[str]:
    lines = map(str.strip, values.file_text(path).splitlines())
    return [line for line in lines if line and not line.startswith("#")]
