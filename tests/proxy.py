"""A TCP proxy in front of a test's own server, which can stall or crawl as a bad network does."""

import select
import socket
import threading
import time
from contextlib import contextmanager, suppress

import sqlalchemy as sa


class Proxy:
    """A stalled connection passes nothing on, in either direction: not even that one side has hung up."""

    def __init__(self, url):
        self.stall_after = None  # bytes from the server, on each connection
        self.stalls = float("inf")  # how many more connections may stall
        self.pause = 0  # seconds after each kilobyte
        self.has_stalled = threading.Event()
        self._stalled = []
        self._target, self._closed = sa.make_url(url), threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._threads = [threading.Thread(target=self._accept)]
        self.url = self._target.set(port=self._listener.getsockname()[1]).render_as_string(False)
        self._threads[0].start()

    def drop_stalled(self):
        while self._stalled:
            self._stalled.pop().set()

    def close(self):
        self._closed.set()
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def _accept(self):
        while not self._closed.is_set():
            if select.select([self._listener], [], [], 0.05)[0]:
                self._threads.append(threading.Thread(target=self._relay, args=self._listener.accept()[:1]))
                self._threads[-1].start()

    def _relay(self, client):
        address, passed = (self._target.host, self._target.port), 0
        with client, socket.create_connection(address) as server, suppress(OSError):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self._closed.is_set():
                for ready in select.select([client, server], [], [], 0.05)[0]:
                    if not (data := ready.recv(1024 if self.pause else 65536)):
                        return
                    passed += len(data) if ready is server else 0
                    if self.stall_after is not None and passed > self.stall_after and self.stalls > 0:
                        self.stalls -= 1
                        self._stalled.append(dropped := threading.Event())
                        self.has_stalled.set()
                        while not (dropped.is_set() or self._closed.wait(0.05)):
                            pass
                        return
                    (client if ready is server else server).sendall(data)
                    time.sleep(self.pause if len(data) == 1024 else 0)


@contextmanager
def proxied(url):
    proxy = Proxy(url)
    try:
        yield proxy
    finally:
        proxy.close()
