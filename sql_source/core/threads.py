"""Let a producer run ahead of its consumer, by a bounded amount."""

from __future__ import annotations

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Generic, TypeVar

T = TypeVar("T")

_DEPTH = 2
_PATIENCE = 0.05  # seconds between looks at whether the other side has gone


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
                return self._items.put(message, timeout=_PATIENCE)
        raise Abandoned


def produced(
    produce: Callable[[Callable[[T], None]], None], interrupt: Callable[[], None]
) -> Generator[T, None, None]:
    """Run `produce(put)` in a thread, and yield what it puts. `interrupt` wakes it if we leave early."""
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
        thread.join(4 * _PATIENCE)
        if thread.is_alive():
            interrupt()
            thread.join(5)


def prefetched(
    items: Generator[T, None, None], interrupt: Callable[[], None], here: int = 0
) -> Generator[T, None, None]:
    """The first `here` items are made on this thread. If they are fewer, no other is started."""
    first = deque(itertools.islice(items, here))

    def produce(put: Callable[[T], None]) -> None:
        with closing(items):
            while first:
                put(first.popleft())
            for item in items:
                put(item)

    yield from first if len(first) < here else produced(produce, interrupt)
