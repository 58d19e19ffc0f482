"""Handle SIGTERM like Ctrl-C: unwind the stack, discard uncommitted work and release the destination."""

from __future__ import annotations

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from sql_source.core import watchdog

_GRACE = 4  # seconds. Docker and GitHub Actions send SIGKILL a little later


class Terminated(KeyboardInterrupt):
    pass


@contextmanager
def on_sigterm(report_stop: Callable[[KeyboardInterrupt], int]) -> Iterator[None]:
    """Raise `Terminated` in this block on SIGTERM.

    If unwinding takes too long, exit at once with the code from `report_stop`. A load is safe to kill.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    is_over = threading.Event()
    stops: list[KeyboardInterrupt] = []

    # Python runs no handler while DuckDB or a driver has the main thread, but it does write to `writer`.
    def watch() -> None:
        while (number := reader.recv(1)) != b"\0":
            is_ctrl_c = (
                number[0] == signal.SIGINT and signal.getsignal(signal.SIGINT) is signal.default_int_handler
            )
            if is_ctrl_c or number[0] == signal.SIGTERM:
                stops.append(KeyboardInterrupt() if is_ctrl_c else Terminated())
                watchdog.cut_all()
                if not is_over.wait(_GRACE):
                    os._exit(report_stop(stops[0]))

    watcher = threading.Thread(target=watch, name="sql-source signals", daemon=True)
    watcher.start()
    handler, wakeup = signal.signal(signal.SIGTERM, _terminate), signal.set_wakeup_fd(writer.fileno())
    try:
        try:
            yield
        finally:
            is_over.set()
            signal.signal(signal.SIGTERM, handler)
            signal.set_wakeup_fd(wakeup)
            with reader, writer:
                writer.send(b"\0")
                watcher.join()
    except Exception as error:
        if stops:  # DuckDB or a driver has turned it into an error of its own
            raise stops[0] from error
        raise


def _terminate(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one must not break off the cleaning up
    raise Terminated


def _reset_in_child() -> None:
    """Restore SIGTERM in a forked child: a process pool uses it to end workers, not to stop the run."""
    if signal.getsignal(signal.SIGTERM) is _terminate:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
