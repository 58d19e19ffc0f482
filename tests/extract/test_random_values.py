"""Seeded random values of every type arrive equal, through both readers and across blocks."""

from __future__ import annotations

import datetime as dt
import json
import math
import os
import struct
import uuid
from collections.abc import Callable
from decimal import Decimal
from random import Random
from typing import Any

import sql_source
from tests.extract.copies import ask, load

SEED = int(os.environ.get("SEED", 1))
ROWS = 5000  # more than the first block of SQLite's reader, and with the padding several of any other's
LETTERS = "ab \"',\\\t\r\nN.\x01\x7féÿ\ufeff日😀"

Maker = Callable[[Random], Any]


def whole(low: int, high: int) -> Maker:
    return lambda r: r.choice([low, high, 0, r.randint(low, high), r.randint(low, high) >> r.randrange(64)])


def signed(bits: int) -> Maker:
    return whole(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def floating(code: str) -> Maker:
    def make(r: Random) -> float:
        (value,) = struct.unpack(code, r.randbytes(struct.calcsize(code)))
        return value if math.isfinite(value) else 0.5

    return make


def decimal(digits: int, scale: int) -> Maker:
    return lambda r: Decimal(f"{whole(1 - 10**digits, 10**digits - 1)(r)}e-{scale}")


def text(r: Random, letters: str = LETTERS) -> str:
    return "".join(r.choices(letters, k=r.choice([0, 1, 2, 8, 8, 130])))


def binary(r: Random) -> bytes:
    return r.randbytes(r.choice([0, 1, 5, 251]))


def moment(r: Random) -> dt.datetime:
    return dt.datetime.min + dt.timedelta(microseconds=r.randrange(315_537_897_600 * 10**6))


def span(seconds: int) -> Maker:
    return lambda r: dt.timedelta(microseconds=r.randint(-seconds * 10**6, seconds * 10**6))


COMMON: dict[str, Maker] = {
    "smallint": signed(16),
    "integer": signed(32),
    "bigint": signed(64),
    "double precision": floating("d"),
    "decimal(15, 2)": decimal(15, 2),
    "decimal(9, 9)": decimal(9, 9),
    "boolean": lambda r: r.random() < 0.5,
    "date": lambda r: moment(r).date(),
    "text": text,
}
MAKERS: dict[str, dict[str, Maker]] = {
    "postgres": {
        "real": floating("f"),
        "numeric(38, 10)": decimal(38, 10),
        "numeric": lambda r: decimal(18, r.randrange(18))(r),
        "bytea": binary,
        "timestamp": moment,
        "time": lambda r: moment(r).time(),
        "interval": span(10**10),
        "uuid": lambda r: uuid.UUID(int=r.getrandbits(128)),
        "json": lambda r: json.dumps({text(r): [r.random(), None]}),
        "text[]": lambda r: [r.choice([None, text(r)]) for _ in range(r.randrange(3))],
        "bigint[]": lambda r: [signed(64)(r) for _ in range(r.randrange(3))],
    },
    "mysql": {
        "float": floating("f"),
        "bigint unsigned": whole(0, 2**64 - 1),
        "bit(64)": whole(0, 2**64 - 1),
        "decimal(38, 10)": decimal(38, 10),
        "decimal(65, 30)": decimal(36, 18),
        "blob": binary,
        "mediumtext": lambda r: text(r, f"\0{LETTERS}"),
        "datetime(6)": moment,
        "time(6)": span(838 * 3600),
    },
    "sqlite": {
        "varchar": lambda r: text(r, f"\0{LETTERS}"),
        "datetime": moment,
        "time": lambda r: moment(r).time(),
        "decimal(38, 20)": decimal(15, 20),
        "numeric": lambda r: r.choice([signed(32)(r), r.random()]),
    },
}


def test_random_values_arrive_equal(db, monkeypatch):
    makers, random = COMMON | MAKERS[db.kind], Random(SEED)
    columns = ", ".join(f"c{number} {declared}" for number, declared in enumerate(makers))
    rows = [
        (id_, "-" * 2000, *(None if random.random() < 0.1 else make(random) for make in makers.values()))
        for id_ in range(ROWS)
    ]
    db.run(f"CREATE TABLE t (id integer PRIMARY KEY, padding text, {columns})")
    db.insert("t", rows)
    for fast in ("true", "false"):
        monkeypatch.setenv("SOURCES__SQL_DATABASE__FAST_READER", fast)
        load(sql_source.sql_table(db.url, "t"))
        for written, arrived in zip(rows, ask("FROM t ORDER BY id")[0], strict=True):
            assert arrived == written, f"fast_reader={fast}"
