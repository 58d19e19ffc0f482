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
from pathlib import Path
from random import Random
from typing import Any

import pytest

import sql_source
from tests.sources.copies import ask, column_types, load, texts

SEED = int(os.environ.get("SEED", 1))
ROWS = 5000  # more than the first block of SQLite's reader, and with the padding several of any other's
LETTERS = "ab \"',\\\t\r\nN.nbv\b\f\v\x01\x7féÿ\ufeff日😀"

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


def span(low: int, high: int) -> Maker:
    return lambda r: dt.timedelta(microseconds=r.randint(low * 10**6, high * 10**6))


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
        "interval": span(-(10**10), 10**10),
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
        "time(6)": span(0, 838 * 3600),  # some versions of PyMySQL write a negative one wrongly
    },
    "sqlite": {
        "varchar": lambda r: text(r, f"\0{LETTERS}"),
        "datetime": moment,
        "time": lambda r: moment(r).time(),
        "decimal(38, 20)": decimal(15, 20),
        "numeric": lambda r: r.choice([signed(32)(r), r.random()]),
    },
}


SQLITE_TYPES = (
    "INTEGER",
    "REAL",
    "DECIMAL(5,2)",
    "NUMERIC",
    "BOOLEAN",
    "TEXT",
    "DATE",
    "DATETIME",
    "TIME",
    "JSON",
)
SQLITE_VALUES = (
    *("NULL", "0", "1", "-7", "1706659200", str(2**63 - 1), "2.5", "0.1 + 0.2", "1e-7", "1e18", "-9e999"),
    *(
        "1 + 2e-16",
        "2460340.5",
        "''",
        "' '",
        "'t'",
        "'1,2'",
        "'=1'",
        "'0x1'",
        "'nan'",
        "'1e'",
        "'12:00'",
        "'[1]'",
    ),
    *("'2024-01-31'", "'2024-01-31 12'", "'2024-01-31T01:02:03.5Z'", "'0000-01-01'", "x''", "x'31'", "x'ff'"),
    *(f"char({code})" for code in (0, 1, 31)),
)


@pytest.mark.parametrize("seed", [SEED, SEED + 1])
def test_both_readers_treat_stray_sqlite_values_alike(sqlite, monkeypatch, seed):
    random = Random(seed)
    columns = ", ".join(f"c{number} {declared}" for number, declared in enumerate(SQLITE_TYPES))
    for table in range(6):
        rows = (", ".join(random.choices(SQLITE_VALUES, k=len(SQLITE_TYPES))) for _ in range(1 + table % 3))
        inserts = (f"INSERT INTO t{table} VALUES (NULL, {row})" for row in rows)
        sqlite.run(f"CREATE TABLE t{table} (id INTEGER PRIMARY KEY, {columns})", *inserts)
        # A union keeps its first part's declared types, and puts any value under them.
        strays = ", ".join(random.choices(SQLITE_VALUES, k=len(SQLITE_TYPES)))
        sqlite.run(f"CREATE VIEW v{table} AS SELECT * FROM t{table} UNION ALL SELECT 9, {strays}")

    def loaded(fast: str) -> list[Any]:
        monkeypatch.setenv("SOURCES__SQL_DATABASE__FAST_READER", fast)
        Path("copy.duckdb").unlink(missing_ok=True)
        names = load(sql_source.sql_database(sqlite.url, include_views=True)).tables
        unfit = "SELECT table_name, row_key, column_name, value FROM _sql_source_unfit ORDER BY ALL"
        return [*map(column_types, names), *map(texts, names), *ask(unfit)]

    assert loaded("true") == loaded("false")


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
