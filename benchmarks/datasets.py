"""The benchmarks' data. DuckDB makes it, the same every time, and Parquet files cache it."""

from __future__ import annotations

import hashlib
import math
import subprocess
import sys
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import duckdb

from benchmarks import CACHE


@dataclass(frozen=True)
class Column:
    name: str
    type: str  # as PostgreSQL spells it
    value: str  # a DuckDB expression of the row's number, `i`


@dataclass(frozen=True)
class Table:
    name: str
    rows: int
    columns: tuple[Column, ...]
    key: tuple[str, ...] = ("id",)
    cursor: str | None = None  # gets an index

    def scaled(self, scale: float) -> Table:
        return replace(self, rows=max(10, round(self.rows * scale)))

    def file(self) -> Path:
        file = CACHE / "data" / f"{self.name}-{hashlib.md5(repr(self).encode()).hexdigest()}.parquet"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            values = ", ".join(f"({c.value})::{c.type} AS {c.name}" for c in self.columns)
            origin = _tpch_lineitem(self.rows) if self.name == "lineitem" else f"range({self.rows}) AS t(i)"
            draft = file.with_suffix(".draft")
            duckdb.sql(f"SELECT {values} FROM {origin} LIMIT {self.rows}").write_parquet(str(draft))
            draft.replace(file)
        return file


Dataset = tuple[Table, ...]


def lineitem(rows: int = 2_000_000) -> Dataset:
    """The first rows of TPC-H's largest table."""
    types = {
        **dict.fromkeys(("orderkey", "partkey", "suppkey"), "BIGINT"),
        "linenumber": "INTEGER",
        **dict.fromkeys(("quantity", "extendedprice", "discount", "tax"), "DECIMAL(15, 2)"),
        **dict.fromkeys(("returnflag", "linestatus"), "VARCHAR(1)"),
        **dict.fromkeys(("shipdate", "commitdate", "receiptdate"), "DATE"),
        "shipinstruct": "VARCHAR(25)",
        "shipmode": "VARCHAR(10)",
        "comment": "VARCHAR(44)",
    }
    columns = tuple(Column(f"l_{name}", type_, f"l_{name}") for name, type_ in types.items())
    return (Table("lineitem", rows, columns, key=("l_orderkey", "l_linenumber")),)


def events(rows: int = 1_500_000) -> Dataset:
    """Nullable text, JSON, floats and timestamps, with a row every 20 seconds."""
    kind = "['view', 'click', 'purchase', 'zurück'][1 + i % 4]"
    payload = "json_object('n', i % 97, 'tag', 'tag-' || i % 13)"
    columns = (
        _ID,
        Column("user_id", "INTEGER", "hash(i) % 100000"),
        Column("kind", "VARCHAR(20)", kind),
        Column("note", "TEXT", _sometimes(70, "note", "left(md5(i::TEXT), 8 + i % 25)")),
        Column("payload", "JSON", _sometimes(80, "payload", payload)),
        Column("score", "DOUBLE PRECISION", _sometimes(90, "score", "hash(i, 1) % 1000000 / 7")),
        Column("seen_at", "TIMESTAMP", _sometimes(60, "seen", _time("hash(i, 2) % 30000000"))),
        Column("updated_at", "TIMESTAMP", _time("i * 20")),
    )
    return (Table("events", rows, columns, cursor="updated_at"),)


def many_tables(tables: int, rows: int) -> Dataset:
    return tuple(Table(f"table_{n}", rows, (_ID, *_assorted(6, seed=n))) for n in range(tables))


def with_cursors(dataset: Dataset) -> Dataset:
    stamp = Column("updated_at", "TIMESTAMP", _time("i * 20"))
    return tuple(replace(table, columns=(*table.columns, stamp), cursor=stamp.name) for table in dataset)


def wide(columns: int, rows: int) -> Dataset:
    return (Table("wide", rows, (_ID, *_assorted(columns - 1))),)


def large_values(rows: int) -> Dataset:
    """Texts of 1 MB, with a row every day."""
    body = "list_aggregate([md5(i || '-' || part) FOR part IN range(1024)], 'string_agg', '')"
    columns = (
        _ID,
        Column("body", "TEXT", f"repeat({body}, 32)"),
        Column("updated_at", "TIMESTAMP", _time("i * 86400")),
    )
    return (Table("documents", rows, columns, cursor="updated_at"),)


def mostly_null(rows: int) -> Dataset:
    columns = [replace(column, value=_sometimes(3, column.name, column.value)) for column in _assorted(40)]
    return (Table("sparse", rows, (_ID, *columns)),)


def keyed_by(type_: str, rows: int) -> Dataset:
    """Keys in no order."""
    return (Table("accounts", rows, (Column("id", type_, "md5(i::TEXT)"), *_assorted(6))),)


def without_key(dataset: Dataset) -> Dataset:
    return tuple(replace(table, key=()) for table in dataset)


_ID = Column("id", "BIGINT", "i")


def _assorted(count: int, seed: int = 0) -> list[Column]:
    kinds = [
        ("INTEGER", "{} % 100000"),
        ("DOUBLE PRECISION", "{} % 1000000 / 7"),
        ("DATE", "DATE '2020-01-01' + ({} % 2000)::INTEGER"),
        ("VARCHAR(8)", "'v' || {} % 50"),
    ]
    return [
        Column(f"c{n}", type_, value.format(f"hash(i, {n}, {seed})"))
        for n, (type_, value) in enumerate(islice(cycle(kinds), count))
    ]


def _sometimes(percent: int, seed: str, value: str) -> str:
    return f"CASE WHEN hash(i, '{seed}') % 100 < {percent} THEN {value} END"


def _time(seconds: str) -> str:
    # Early enough for the largest tables to end in the past. Every run reads rows from the future again.
    return f"TIMESTAMP '2010-01-01' + to_seconds({seconds})"


def _tpch_lineitem(rows: int) -> str:
    factor = max(0.34, math.ceil(rows / 59_000) / 100)  # a factor of 1 gives about 6,000,000 rows
    folder = CACHE / "data" / f"tpch-{factor}"
    if not (folder / "lineitem.parquet").exists():
        generator = Path(sys.executable).with_name("tpchgen-cli")
        options = (f"--scale-factor={factor}", "--tables=lineitem", f"--output-dir={folder}", "--quiet")
        subprocess.run([generator, "parquet", *options], check=True)
    return f"'{folder}/lineitem.parquet'"
