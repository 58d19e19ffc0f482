"""A source that answers slowly: a loopback proxy that limits the speed of each connection."""

from __future__ import annotations

import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import sqlalchemy as sa


@contextmanager
def slow_link(url: str, bytes_per_second: float) -> Iterator[str]:
    """The URL of the same database, through the proxy."""
    direct = sa.make_url(url)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((direct.host, direct.port)) as server:
                threading.Thread(target=_pass_on, args=(self.request, server, bytes_per_second)).start()
                _pass_on(server, self.request, bytes_per_second)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield direct.set(port=proxy.server_address[1]).render_as_string(hide_password=False)
        finally:
            proxy.shutdown()


def _pass_on(sender: socket.socket, receiver: socket.socket, bytes_per_second: float) -> None:
    with suppress(OSError):  # either end may hang up first
        receiver.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := sender.recv(65536):
            receiver.sendall(data)
            time.sleep(len(data) / bytes_per_second)
    with suppress(OSError):
        receiver.shutdown(socket.SHUT_RDWR)
