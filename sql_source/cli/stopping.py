"""Stop on SIGTERM as on Ctrl-C: unwind, which discards what is not published and releases the destination."""

from __future__ import annotations

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

_GRACE = 5  # seconds. Docker and GitHub Actions kill a little later


class Terminated(KeyboardInterrupt):
    pass


@contextmanager
def on_sigterm(last_words: Callable[[], int]) -> Iterator[None]:
    """If unwinding takes too long, exit with the code from `last_words`: a load is safe to kill."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    heard, told = socket.socketpair()
    told.setblocking(False)
    is_over, is_asked = threading.Event(), threading.Event()

    # Python runs no handler while DuckDB or a driver has the main thread, but it does write to `told`.
    def watch() -> None:
        while (number := heard.recv(1)) != b"\0":
            if number[0] == signal.SIGTERM:
                is_asked.set()
                if not is_over.wait(_GRACE):
                    os._exit(last_words())

    watcher = threading.Thread(target=watch, name="sql-source signals", daemon=True)
    watcher.start()
    handler, wakeup = signal.signal(signal.SIGTERM, _terminate), signal.set_wakeup_fd(told.fileno())
    try:
        try:
            yield
        finally:
            is_over.set()
            signal.signal(signal.SIGTERM, handler)
            signal.set_wakeup_fd(wakeup)
            with heard, told:
                told.send(b"\0")
                watcher.join()
    except Exception as error:
        if is_asked.is_set():  # DuckDB or a driver has turned it into an error of its own
            raise Terminated from error
        raise


def _terminate(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one must not break off the cleaning up
    raise Terminated


def _leave_in_child() -> None:
    """A pool ends its workers with SIGTERM, which is not meant for the run."""
    if signal.getsignal(signal.SIGTERM) is _terminate:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)
