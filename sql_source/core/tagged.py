"""JSON that gives back exactly the dates, decimals and bytes that went in. State and packages use it."""

from __future__ import annotations

import datetime as dt
import json
import uuid
from collections.abc import Callable
from decimal import Decimal
from typing import Any

_TICK = dt.timedelta(microseconds=1)
_KINDS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "$timestamp": (dt.datetime, dt.datetime.isoformat, dt.datetime.fromisoformat),
    "$date": (dt.date, dt.date.isoformat, dt.date.fromisoformat),
    "$time": (dt.time, dt.time.isoformat, dt.time.fromisoformat),
    "$decimal": (Decimal, str, Decimal),
    "$bytes": (bytes, bytes.hex, bytes.fromhex),
    "$microseconds": (dt.timedelta, lambda span: str(span // _TICK), lambda text: int(text) * _TICK),
    "$uuid": (uuid.UUID, str, uuid.UUID),
}


def dumps(value: Any) -> str:
    return json.dumps(value, default=_tag)


def loads(text: str) -> Any:
    return json.loads(text, object_hook=_untag)


def _tag(value: Any) -> dict[str, str]:
    for tag, (kind, write, _) in _KINDS.items():
        if isinstance(value, kind):
            return {tag: write(value)}
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def _untag(found: dict[str, Any]) -> Any:
    tag = next(iter(found), "")
    return _KINDS[tag][2](found[tag]) if len(found) == 1 and tag in _KINDS else found
