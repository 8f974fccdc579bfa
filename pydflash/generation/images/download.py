"""Downloads an image whose URL may come from a stranger, within limits on time, size and addresses."""

import http.client
import ipaddress
import socket
import threading
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from pydflash._version import __version__
from pydflash.errors import BadValueError
from pydflash.generation.images.decoding import MAX_FILE_BYTES

SECONDS = 10


def download(url: str, allow_private: bool) -> bytes:
    """Without `allow_private`, it connects only to public addresses, after a redirect too."""
    with ExitStack() as cleanup:
        connector = _Connector(allow_private, cleanup)
        # The default opener would also take proxies from the environment, and redirects to FTP.
        opener = urllib.request.OpenerDirector()
        opener.addheaders = [("User-Agent", f"pydflash/{__version__}")]
        for handler in (
            _Handler(connector),
            _RedirectHandler(),
            urllib.request.HTTPErrorProcessor(),
            urllib.request.HTTPDefaultErrorHandler(),
            urllib.request.UnknownHandler(),
        ):
            opener.add_handler(handler)
        try:
            with opener.open(url) as reply:
                data: bytes = reply.read(MAX_FILE_BYTES + 1)
        except BadValueError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            connector.check_time()
            # A reply that is not HTTP could be another service's secret, so it is not quoted.
            cause = "the reply is not HTTP" if isinstance(error, http.client.HTTPException) else error
            raise BadValueError(f"its download failed: {getattr(cause, 'reason', cause)}") from None
        connector.check_time()
        return data


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        ip = ip.ipv4_mapped or ip.sixtofour or ip
    return ip.is_global and not ip.is_multicast and not ip.is_reserved


class _Connector:
    """Opens the connections of one download, and cuts them when its time is up."""

    def __init__(self, allow_private: bool, cleanup: ExitStack) -> None:
        self._allow_private, self._cleanup = allow_private, cleanup
        self._deadline = time.monotonic() + SECONDS

    def check_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise BadValueError(f"its download took more than {SECONDS} seconds")

    def connect(self, address: tuple[str, int], *_: object) -> socket.socket:
        """The host is resolved once, so the addresses that are checked are the ones that are used."""
        host, port = address
        found = [str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        if not self._allow_private and not all(map(is_public, found)):
            raise BadValueError(
                f"{host} is not a public address; media_allow_private_urls (--media-allow-private-urls) "
                "allows those"
            )
        for ip in found[:-1]:
            with suppress(OSError):
                return self._connect_to(ip, port)
        return self._connect_to(found[-1], port)

    def _connect_to(self, ip: str, port: int) -> socket.socket:
        self.check_time()
        connection = socket.create_connection((ip, port), max(self._deadline - time.monotonic(), 0.001))
        # A socket's timeout counts for each read, so a server could send a byte at a time for ever.
        copy = self._cleanup.enter_context(connection.dup())
        timer = threading.Timer(self._deadline - time.monotonic(), partial(_cut, copy))
        self._cleanup.callback(timer.cancel)
        timer.start()
        return connection


def _cut(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class _Handler(urllib.request.AbstractHTTPHandler):
    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def __init__(self, connector: _Connector) -> None:
        super().__init__()
        self._connector = connector

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        def connection(host: str, **options: Any) -> http.client.HTTPConnection:
            kind = http.client.HTTPSConnection if request.type == "https" else http.client.HTTPConnection
            made: Any = kind(host, **options)
            made._create_connection = self._connector.connect
            return made  # type: ignore[no-any-return]

        return self.do_open(connection, request)

    https_open = http_open


class _RedirectHandler(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: Any, reply: Any, *rest: Any) -> Any:
        reply.close()  # or its body would be read whole, however large it is
        return super().redirect_request(request, reply, *rest)
