"""Bound the wait for a server, whichever driver does the waiting.

A driver that is blocked on a socket ignores timers and signals, but returns once the socket is shut
down. So a thread watches the sessions: it logs a long silence, and shuts the socket down if that goes on.
"""

from __future__ import annotations

import atexit
import functools
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

log = logging.getLogger("sql_source")

_TICK = 0.2  # seconds between checks
_REMINDER = 60  # seconds between log lines
_BYTES_RECEIVED = slice(128, 136)  # tcpi_bytes_received, in Linux's struct tcp_info


class _Patrol:
    """The thread that checks every active watchdog. Starting one for each session would slow small tables."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # held during a check, so that none outlasts its session
        self.active: set[Watchdog] = set()
        self._thread: threading.Thread | None = None
        self._dismissed = threading.Event()

    def add(self, watchdog: Watchdog) -> None:
        with self.lock:
            self.active.add(watchdog)
            if not self._thread:
                self._dismissed = threading.Event()
                self._thread = threading.Thread(
                    target=self._run, args=(self._dismissed,), name="sql-source watchdog", daemon=True
                )
                self._thread.start()

    def remove(self, watchdog: Watchdog) -> None:
        with self.lock:
            self.active.discard(watchdog)

    def end_if_idle(self) -> None:
        with self.lock:
            if self.active or not (thread := self._thread):
                return
            self._thread = None
            self._dismissed.set()
        if thread is not threading.current_thread():
            thread.join()

    def _run(self, dismissed: threading.Event) -> None:
        while not dismissed.wait(_TICK):
            with self.lock:
                for watchdog in self.active:
                    watchdog.check()
            self.end_if_idle()


_patrol = _Patrol()


class Watchdog:
    """Watches one session, from the start of its `with` block to the end."""

    def __init__(self, waiting_for: str, timeout: float, log_after: float) -> None:
        self.has_fired = False
        self._waiting_for, self._timeout, self._log_after = waiting_for, timeout, log_after
        self._socket: socket.socket | None = None
        self._is_paused = self._reads_signals = False
        self._resumed = 0  # counts the pauses; each one follows some progress
        self._seen: tuple[int, bytes] | None = None  # the progress at the last check
        self._since, self._next_line = time.monotonic(), log_after

    def __enter__(self) -> Watchdog:
        _patrol.add(self)
        self._listen()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_listening()
        _patrol.remove(self)
        if self._socket:
            self._socket.close()

    def guard(self, descriptor: int | None) -> None:
        """Set the socket to shut down on a timeout. Without one, a long wait is only logged."""
        if descriptor is not None:
            self._socket = _duplicate(descriptor)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock in this block, where the program is working and not waiting for the server."""
        self._stop_listening()
        self._is_paused = True
        try:
            yield
        finally:
            self._resumed += 1
            self._is_paused = False
            self._listen()

    def cut(self) -> None:
        """End the session's wait, from any thread."""
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def check(self) -> None:
        if self.has_fired:
            return
        if self._reads_signals and _received_ctrl_c():
            cut_all()
        progress = self._resumed, self._bytes_received()
        if self._is_paused or progress != self._seen:
            self._seen, self._since, self._next_line = progress, time.monotonic(), self._log_after
        silence = time.monotonic() - self._since
        if silence >= self._next_line:
            log.warning("Waiting for %s. No answer for %.0f s.", self._waiting_for, silence)
            self._next_line += _REMINDER
        if silence >= self._timeout and self._socket:
            self.has_fired = True
            self.cut()

    def _bytes_received(self) -> bytes:
        """Linux's byte counter for a TCP socket. Elsewhere, only a block of rows counts as progress."""
        if sys.platform == "linux" and self._socket:
            with suppress(OSError):
                info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.stop)
                return info[_BYTES_RECEIVED]
        return b""

    def _listen(self) -> None:
        """Python runs no signal handler while a driver has the main thread, but it does write to a socket."""
        if threading.current_thread() is threading.main_thread():
            if (other := signal.set_wakeup_fd(_signals()[1].fileno(), warn_on_full_buffer=False)) == -1:
                _received_ctrl_c()  # an earlier one has been dealt with
                self._reads_signals = True
            else:  # such as an event loop's, or the command line's
                signal.set_wakeup_fd(other)

    def _stop_listening(self) -> None:
        if self._reads_signals and threading.current_thread() is threading.main_thread():
            signal.set_wakeup_fd(-1)
        self._reads_signals = False


def cut_all() -> None:
    """End every session's wait, because the process has been asked to stop."""
    for watchdog in list(_patrol.active):
        watchdog.cut()


def rest() -> None:
    """End the watching thread now, if no session is open. It would end by itself a moment later."""
    _patrol.end_if_idle()


def hang_up(descriptor: int | None) -> None:
    """End a driver's wait on its socket, from another thread."""
    if descriptor is not None:
        with suppress(OSError), _duplicate(descriptor) as handle:
            handle.shutdown(socket.SHUT_RDWR)


def _duplicate(descriptor: int) -> socket.socket:
    """A second handle on a driver's socket. It stays valid even if the driver closes its own."""
    if socket.getdefaulttimeout() is None or sys.platform == "win32":
        return socket.socket(fileno=socket.dup(descriptor))
    # A default time-out makes each new handle non-blocking, and the driver's with it.
    was_blocking, handle = os.get_blocking(descriptor), socket.socket(fileno=socket.dup(descriptor))
    os.set_blocking(descriptor, was_blocking)
    return handle


@functools.cache
def _signals() -> tuple[socket.socket, socket.socket]:
    """A socket pair for `signal.set_wakeup_fd`: the end to read, and the end that Python writes to."""
    reader, writer = socket.socketpair()
    reader.setblocking(False)
    writer.setblocking(False)
    atexit.register(reader.close)
    atexit.register(writer.close)
    return reader, writer


def _received_ctrl_c() -> bool:
    with suppress(OSError):
        is_received = signal.SIGINT in _signals()[0].recv(4096)
        return is_received and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return False


if hasattr(os, "register_at_fork"):  # a worker must not cut its parent's sessions, or take its signals
    os.register_at_fork(after_in_child=functools.partial(_Patrol.__init__, _patrol))
    os.register_at_fork(after_in_child=_signals.cache_clear)
