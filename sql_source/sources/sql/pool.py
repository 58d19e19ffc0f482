"""The connection pool of an Engine that we make."""

from __future__ import annotations

import selectors
import time
from collections.abc import Callable
from typing import Any, cast

import sqlalchemy as sa

_TRUSTED = 1  # seconds for which a connection that has just answered is taken to be alive


def options(size: int) -> dict[str, Any]:
    return {"poolclass": sa.QueuePool, "pool_size": size, "max_overflow": 0, "pool_timeout": None}


def is_in_use(engine: sa.Engine) -> bool:
    return isinstance(engine.pool, sa.QueuePool) and bool(engine.pool.checkedout())


class Liveness:
    """Pings a connection before its next use, if in doubt. `pool_pre_ping` costs a round trip each time."""

    def __init__(self, engine: sa.Engine, socket_of: Callable[[Any], int | None]) -> None:
        self._dialect, self._socket_of = engine.dialect, socket_of
        self._idle: dict[Any, float] = {}  # when each of the pool's records came back
        sa.event.listen(engine, "checkin", self._on_checkin)
        sa.event.listen(engine, "checkout", self._on_checkout)
        sa.event.listen(engine, "close", lambda _driver, record: self._idle.pop(record, None))

    def has_ready_connection(self, engine: sa.Engine) -> bool:
        """Whether the next checkout will neither connect nor ping."""
        idle, pool = dict(self._idle), cast(sa.QueuePool, engine.pool)  # as `options` has it
        is_all_known = idle and not is_in_use(engine) and pool.checkedin() == len(idle)
        return bool(is_all_known) and all(map(self._is_trusted, idle, idle.values()))

    def _on_checkin(self, driver: Any, record: Any) -> None:
        if driver:
            self._idle[record] = time.monotonic()

    def _on_checkout(self, driver: Any, record: Any, _proxy: Any) -> None:
        used_at = self._idle.pop(record, None)
        if used_at and not self._is_trusted(record, used_at):
            try:
                self._dialect.do_ping(driver)
            except self._dialect.loaded_dbapi.Error:
                raise sa.exc.InvalidatePoolError from None

    def _is_trusted(self, record: Any, used_at: float) -> bool:
        return time.monotonic() - used_at < _TRUSTED and _is_quiet(self._socket_of(record.dbapi_connection))


def _is_quiet(descriptor: int | None) -> bool:
    """A server that has ended an idle session has sent a last message, or closed the socket."""
    if descriptor is None:
        return False
    with selectors.DefaultSelector() as selector:
        selector.register(descriptor, selectors.EVENT_READ)
        return not selector.select(0)
