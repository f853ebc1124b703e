"""The listening socket, claimed early so that a busy port is found at once, and its connections."""

import asyncio
import errno
import ipaddress
import math
import socket

from uvicorn.protocols.http.h11_impl import H11Protocol

from specrl.engine.errors import InputError
from specrl.server import limits


class Connection(H11Protocol):
    """An HTTP connection that aborts when its client stops reading. An orderly close would wait for ever."""

    _check: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any unsent byte pauses the writing

    def pause_writing(self) -> None:
        super().pause_writing()
        self._require_progress(math.inf)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._check:
            self._check.cancel()

    def _require_progress(self, unsent_before: float) -> None:
        if (unsent := self.transport.get_write_buffer_size()) >= unsent_before:
            self.transport.abort()
        elif unsent:
            self._check = self.loop.call_later(limits.READER_SECONDS, self._require_progress, unsent)


def claim(host: str, port: int) -> socket.socket:
    """Bind the port without listening, so that clients are refused until the server is ready."""
    if not 0 <= port <= 65535:
        raise InputError(f"--port must be from 0 (any free one) to 65535, not {port}.")
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot find the host {host!r}. Give --host an address of this machine.") from error
    family, kind, protocol, _, address = min(candidates, key=lambda one: one[0] != socket.AF_INET)
    listener = None
    try:
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        if listener:
            listener.close()
        raise _unavailable(host, port, error) from error
    return listener


def listen(listener: socket.socket) -> None:
    try:
        listener.listen()
    except OSError as error:  # another server claimed the same port, and was ready first
        host, port, *_ = listener.getsockname()
        raise _unavailable(host, port, error) from error


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _unavailable(host: str, port: int, error: OSError) -> InputError:
    if error.errno == errno.EADDRINUSE:
        return InputError(
            f"Port {port} is already in use on {host}. Stop what holds it, or choose another --port."
        )
    return InputError(
        f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or --port."
    )
