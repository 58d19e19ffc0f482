"""A time counts only if the destination holds the right rows."""

from __future__ import annotations

from pathlib import Path

import duckdb
from deltalake import DeltaTable

from benchmarks.datasets import Table
from benchmarks.jobs.load import DATASET, DUCKDB_FILE, LAKE_FOLDER
from tests.databases import Database


class Failed(Exception):
    """A job crashed, or loaded the wrong rows."""


def verify(expected: dict[str, tuple[Table, str]], folder: Path, postgres: Database | None) -> None:
    """`expected` gives, for each loaded table, its columns and a DuckDB query for its rows."""
    with duckdb.connect() as duck:
        duck.execute("SET TimeZone = 'UTC'")
        if (folder / DUCKDB_FILE).exists():
            duck.execute(f"ATTACH '{folder / DUCKDB_FILE}' AS destination (READ_ONLY)")
        for name, (table, query) in expected.items():
            wanted = _fingerprint(duck, table, f"({query})")
            try:
                found = _fingerprint(duck, table, _loaded(name, folder, postgres))
            except duckdb.Error as error:
                raise Failed(f"{name} cannot be read: {error}") from None
            if found != wanted:
                raise Failed(f"{name} has the row count and checksum {found}, not {wanted}.")


def _loaded(name: str, folder: Path, postgres: Database | None) -> str:
    if postgres:
        file = folder / f"{name}.csv"
        with postgres.engine.connect() as connection, file.open("wb") as output:
            connection.connection.cursor().copy_expert(f"COPY {DATASET}.{name} TO STDOUT CSV HEADER", output)
        return f"read_csv('{file}', header = true, all_varchar = true, delim = ',', quote = '\"')"
    if (folder / LAKE_FOLDER).exists():
        return f"read_parquet({DeltaTable(folder / LAKE_FOLDER / DATASET / name).file_uris()})"
    return f"destination.{DATASET}.{name}"


def _fingerprint(duck: duckdb.DuckDBPyConnection, table: Table, relation: str) -> tuple[int, int]:
    """Tools may choose other types for a column, or space JSON differently, so long as the values agree."""
    values = [f"json({c.name})" if c.type == "JSON" else f"{c.name}::{c.type}" for c in table.columns]
    return duck.execute(f"SELECT count(*), sum(hash({', '.join(values)})) FROM {relation}").fetchone()
