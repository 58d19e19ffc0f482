"""A distant source: a loopback proxy that delays each connection's bytes, or limits their speed."""

from __future__ import annotations

import math
import queue
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import sqlalchemy as sa


@dataclass(frozen=True)
class Link:
    round_trip: float = 0  # seconds
    bytes_per_second: float = math.inf  # for each connection


@dataclass
class Proxy:
    url: str = ""  # of the same database, through the proxy
    requests: list[bytes] = field(default_factory=list)  # how each round trip began


@contextmanager
def slow_link(url: str, link: Link) -> Iterator[Proxy]:
    direct, proxy = sa.make_url(url), Proxy()

    class Relay(socketserver.BaseRequestHandler):
        is_answered = True

        def handle(self) -> None:
            with socket.create_connection((direct.host, direct.port)) as server:
                threading.Thread(target=_pass_on, args=(self.request, server, link, self.asked)).start()
                _pass_on(server, self.request, link, self.answered)

        def asked(self, data: bytes) -> None:
            if self.is_answered:
                proxy.requests.append(data[:200])
            self.is_answered = False

        def answered(self, data: bytes) -> None:
            self.is_answered = True

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, args=(0.05,)).start()
        try:
            proxy.url = direct.set(port=listener.server_address[1]).render_as_string(hide_password=False)
            yield proxy
        finally:
            listener.shutdown()


def _pass_on(
    sender: socket.socket, receiver: socket.socket, link: Link, note: Callable[[bytes], None]
) -> None:
    """Bytes are taken while earlier ones are on their way, so a delay alone does not limit the speed."""
    on_the_way: queue.Queue[tuple[float, bytes]] = queue.Queue(256)

    def deliver() -> None:
        while (item := on_the_way.get())[1]:
            due, data = item
            time.sleep(max(0, due - time.monotonic()))
            with suppress(OSError):  # either end may hang up first
                receiver.sendall(data)
        with suppress(OSError):
            receiver.shutdown(socket.SHUT_RDWR)

    receiver.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    (courier := threading.Thread(target=deliver)).start()
    with suppress(OSError):
        while data := sender.recv(65536):
            note(data)
            on_the_way.put((time.monotonic() + link.round_trip / 2, data))
            time.sleep(len(data) / link.bytes_per_second)
    on_the_way.put((0, b""))
    courier.join()
