"""Let a producer run ahead of its consumer by a bounded amount, and give up on a call that hangs."""

from __future__ import annotations

import contextvars
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from typing import Generic, TypeVar

T = TypeVar("T")

_DEPTH = 2
_POLL = 0.05  # seconds between checks of whether the other side has gone


class Abandoned(Exception):
    """The consumer has stopped listening."""


class Channel(Generic[T]):
    """A short queue between two threads. Either side can end it, and neither is left waiting."""

    def __init__(self) -> None:
        self._items: queue.Queue[tuple[T] | BaseException | None] = queue.Queue(_DEPTH)
        self._abandoned = threading.Event()

    def put(self, item: T) -> None:
        self._send((item,))

    def end(self, error: BaseException | None = None) -> None:
        with suppress(Abandoned):
            self._send(error)

    def abandon(self) -> None:
        self._abandoned.set()

    def items(self) -> Generator[T, None, None]:
        try:
            while (message := self._items.get()) is not None:
                if isinstance(message, BaseException):
                    raise message
                yield message[0]
        finally:
            self.abandon()

    def _send(self, message: tuple[T] | BaseException | None) -> None:
        while not self._abandoned.is_set():
            with suppress(queue.Full):
                return self._items.put(message, timeout=_POLL)
        raise Abandoned


def produced(
    produce: Callable[[Callable[[T], None]], None], interrupt: Callable[[], None]
) -> Generator[T, None, None]:
    """Run `produce(put)` in a thread, and yield what it puts. `interrupt` unblocks it on early exit."""
    channel: Channel[T] = Channel()

    def run() -> None:
        try:
            produce(channel.put)
        except BaseException as error:
            channel.end(error)
        else:
            channel.end()

    thread = threading.Thread(target=run, name="sql-source reader", daemon=True)
    thread.start()
    try:
        yield from channel.items()
    finally:
        thread.join(4 * _POLL)
        if thread.is_alive():
            interrupt()
            thread.join(5)


def within(seconds: float, call: Callable[[], T], discard: Callable[[T], None]) -> T | None:
    """The result of `call`, or None if it takes longer. A result that comes too late goes to `discard`."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    context, is_in_time = contextvars.copy_context(), False
    threading.Thread(target=context.run, args=(run,), name="sql-source call", daemon=True).start()
    try:
        is_in_time = bool(wait([outcome], seconds).done)
    finally:
        if not is_in_time:
            outcome.add_done_callback(lambda late: None if late.exception() else discard(late.result()))
    return outcome.result() if is_in_time else None


def prefetched(
    items: Generator[T, None, None], interrupt: Callable[[], None], here: int = 0
) -> Generator[T, None, None]:
    """Iterate `items` in a background thread, ahead of the caller.

    The first `here` items are made on the calling thread. If there are fewer, no thread is started.
    """
    first = deque(itertools.islice(items, here))

    def produce(put: Callable[[T], None]) -> None:
        with closing(items):
            while first:
                put(first.popleft())
            for item in items:
                put(item)

    yield from first if len(first) < here else produced(produce, interrupt)
