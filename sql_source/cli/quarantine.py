"""`sql-source pipeline NAME quarantine`: show or export the rows that checks kept out."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

import duckdb

from sql_source.cli import places, samples
from sql_source.cli.result import SUCCESS, CommandResult
from sql_source.core import duck, types
from sql_source.core.chunk import FAILED
from sql_source.core.errors import ConfigError, DestinationError
from sql_source.core.info import count
from sql_source.core.schema import Column
from sql_source.destinations.store import Store
from sql_source.staging.quarantine import SUFFIX

_FORMULA = ("=", "+", "-", "@", "\t", "\r")  # a spreadsheet runs a cell that starts with one


def quarantine(args: Namespace) -> CommandResult:
    if args.output and Path(args.output).suffix.lower() not in (".csv", ".parquet"):
        raise ConfigError("--output takes a file whose name ends in .csv or .parquet.")
    with places.opened(args) as (_, store, states), store.cursor() as db:
        counts = samples.row_counts(store, db, [name + SUFFIX for name in states])
        quarantined = {name.removesuffix(SUFFIX): rows for name, rows in counts.items() if rows}
        if not quarantined:
            return CommandResult(
                f"No rows are in quarantine{', so no file was written' * bool(args.output)}.", {"tables": {}}
            )
        if args.output:
            return _export(store, db, quarantined, Path(args.output))
        tables = {
            name: _summary(db, store.relation(name + SUFFIX), quarantined[name], args.rows)
            for name in quarantined
        }
    parts = []
    for name, table in tables.items():
        parts += [f"{name}: {count(table['rows'], 'row')} in quarantine"]
        parts += [f"  {rows:,} failed {check}" for check, rows in table["failed"].items()]
        parts += ["", samples.as_table(table["sample"]), ""] if table["sample"] else []
    return CommandResult("\n".join(parts).rstrip(), {"tables": tables}, SUCCESS, has_warnings=True)


def _summary(db: duck.Connection, relation: str, rows: int, shown: int) -> dict[str, Any]:
    reasons = f"SELECT name, count(*) FROM (SELECT unnest({FAILED.name}) AS name FROM {relation}) GROUP BY 1"
    failed = dict(duck.rows(db, f"{reasons} ORDER BY 2 DESC, 1"))
    return {"rows": rows, "failed": failed, "sample": samples.as_text(db, relation, shown)}


def _export(store: Store, db: duck.Connection, quarantined: dict[str, int], file: Path) -> CommandResult:
    if len(quarantined) > 1:
        raise ConfigError(f"A file holds one table's rows. Name one of: {', '.join(quarantined)}.")
    ((name, rows),) = quarantined.items()
    kind, columns = file.suffix[1:].lower(), store.tables()[name.lower() + SUFFIX].columns
    listed = ", ".join(map(_as_plain_text, columns)) if kind == "csv" else "*"
    query = f"SELECT {listed} FROM {store.relation(name + SUFFIX)}"
    try:
        db.execute(f"COPY ({query}) TO {duck.literal(str(file.resolve()))} (FORMAT {kind})")
    except duckdb.IOException as error:
        raise DestinationError(f"{error}. Choose a folder that you may write to.") from None
    facts = {"tables": {name: {"rows": rows}}, "output": str(file)}
    return CommandResult(
        f"Wrote {count(rows, 'row')} of {name}'s quarantine to {file}.", facts, SUCCESS, True
    )


def _as_plain_text(column: Column) -> str:
    value, heading = duck.quote(column.name), "'" * column.name.startswith(_FORMULA) + column.name
    if not types.is_number(column.type):
        text, starts = f"CAST({value} AS VARCHAR)", ", ".join(map(duck.literal, _FORMULA))
        value = f"CASE WHEN left({text}, 1) IN ({starts}) THEN '''' || {text} ELSE {text} END"
    return f"{value} AS {duck.quote(heading)}"
