"""The sockets that the server listens on."""

import contextlib
import os
import pathlib
import socket
from collections.abc import Iterator, Sequence


@contextlib.contextmanager
def listening(hosts: Sequence[str], port: int, reuse_port: bool) -> Iterator[list[socket.socket]]:
    """A socket for each host. One that ends in .sock is a UNIX socket's path, and the others share a port."""
    if not hosts:
        raise ValueError("--host needs at least one address")
    if port > 65535:
        raise ValueError(f"--port must be at most 65535, not {port}")
    only_address = sum(not host.endswith(".sock") for host in hosts) == 1
    with contextlib.ExitStack() as stack:
        listeners = []
        for host in hosts:
            is_path = host.endswith(".sock")
            try:
                opened = _on_path(host) if is_path else _on_port(host, port, reuse_port, only_address)
                listeners.append(stack.enter_context(opened))
            except OSError as error:
                place = host if is_path else f"{host} port {port}"
                raise OSError(f"cannot listen on {place}: {error.strerror or error}") from None
            if not is_path:
                port = listeners[-1].getsockname()[1]
        yield listeners


def url(listener: socket.socket) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix://{listener.getsockname()}"
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _on_port(host: str, port: int, reuse_port: bool, only_address: bool) -> socket.socket:
    """If :: is the only address, it takes IPv4 too."""
    host = host.strip("[]")
    listener = socket.create_server(
        (host, port),
        family=socket.AF_INET6 if ":" in host else socket.AF_INET,
        reuse_port=reuse_port,
        dualstack_ipv6=host == "::" and only_address,
    )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio leaves a given socket as it is
    return listener


@contextlib.contextmanager
def _on_path(path: str) -> Iterator[socket.socket]:
    """Replaces a socket that a killed server has left. A live one, or any other file, is an error."""
    if pathlib.Path(path).is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(path)
            except ConnectionRefusedError:
                os.unlink(path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        created = os.stat(path)
        try:
            listener.listen()
            yield listener
        finally:
            with contextlib.suppress(FileNotFoundError):
                # The next server may have taken the path while this one was shutting down.
                if os.stat(path).st_ctime_ns == created.st_ctime_ns:
                    os.unlink(path)
