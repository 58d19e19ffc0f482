"""Give staged rows the types and spellings of an adopted table, so that an unchanged row compares equal."""

from __future__ import annotations

import decimal
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import starmap

import pyarrow as pa

from sql_source.core import duck, types
from sql_source.core.duck import names, quote, same
from sql_source.core.schema import Column
from sql_source.destinations.store import RowSet
from sql_source.staging.copy import Copy
from sql_source.staging.ingest import Staged
from sql_source.workspace import sets
from sql_source.workspace.stage import Stage

# Given a relation with the column `value`, it returns one that also has each value's `meaning`.
Meanings = Callable[[Stage, str], str]

_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
_TEXTS_AT_ONCE = 2048
_ISO_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+]\d\d(:?\d\d)?)?"


def conform(staged: Staged, copy: Copy) -> None:
    """A column gets the table's type if that holds all of its values. Otherwise it widens as usual."""
    if not (copy.state.adoption and copy.schema):
        return
    stages = [stage for stage in (staged.upserts, staged.rejected, staged.deletes, staged.listing) if stage]
    read = {column.name: column.type for column in staged.upserts.user_columns}
    # A cast to or from bytes has escapes of its own.
    fitting = {
        c.name: c for c in copy.schema.columns if c.name in read and "BLOB" not in (c.type, read[c.name])
    }
    for stage in stages:
        for name in _lossy(stage, fitting):
            del fitting[name]
    for stage in stages:
        if changing := _changing(stage, fitting):
            stage.convert({new: _converted(quote(old.name), old.type, new.type) for old, new in changing})

    if copy.is_replaced or not staged.plan.matches_rows:
        return
    matched_on = staged.plan.key if staged.plan.merges else staged.plan.key_and_cursor
    identity = [fitting[name] for name in matched_on if name in fitting]
    for stage in filter(None, (staged.upserts, staged.listing)):
        for column in (each for each in fitting.values() if stage.has(each) and each not in identity):
            for meanings in _ways_to_compare({column.type, read[column.name]}) if stage.rows else ():
                _respell(staged, stage, copy, column, list(filter(stage.has, identity)), meanings)


def unreliable_columns(staged: Staged, copy: Copy) -> set[str]:
    """In an append with no key, the columns by which some rows that dlt loaded would not be recognised.

    dlt may have rounded their values, or written them otherwise. That shows where the source and the table
    have equally many rows for a cursor value, and yet differ.
    """
    stage, cursor = staged.upserts, staged.plan.cursor
    stored = {column.name: column.type for column in copy.kept_columns}
    alike = [column for column in stage.user_columns if stored.get(column.name) == column.type]
    if staged.plan.key or not (cursor and cursor in {column.name for column in alike}):
        return set()
    sums = ", ".join(f"sum(hash({quote(column.name)})) AS sum_{n}" for n, column in enumerate(alike))
    ours, theirs = (
        f"(SELECT {quote(cursor)} AS value, count(*) AS total, {sums} FROM {rows} GROUP BY 1)"
        for rows in (stage.name, copy.rows(alike, ()))
    )
    differs = ", ".join(f"bool_or(a.sum_{n} != b.sum_{n})" for n in range(len(alike)))
    (found,) = duck.rows(stage.db, f"SELECT {differs} FROM {ours} a JOIN {theirs} b USING (value, total)")
    reliable = {column.name for column, is_different in zip(alike, found, strict=True) if not is_different}
    return {column.name for column in stage.user_columns} - reliable


def _changing(stage: Stage, wanted: Mapping[str, Column]) -> list[tuple[Column, Column]]:
    """The stage's columns that have another type, each as it is and as it is wanted."""
    others = (column for column in stage.columns if wanted.get(column.name, column).type != column.type)
    return [(column, replace(column, type=wanted[column.name].type)) for column in others]


def _lossy(stage: Stage, wanted: Mapping[str, Column]) -> list[str]:
    """The columns with a value that does not come back from the wanted type as it was."""
    if not (stage.rows and (changing := _changing(stage, wanted))):
        return []

    def is_changed(old: Column, new: Column) -> str:
        if (old.type, new.type) == ("VARCHAR", types.TIMESTAMPTZ):  # dlt reads such text as a time
            text = quote(old.name)
            is_time = f"regexp_full_match({text}, '{_ISO_TIME}') AND TRY_CAST({text} AS {new.type}) NOTNULL"
            return f"bool_or({text} NOTNULL AND NOT ({is_time}))"
        back = _converted(_converted(quote(old.name), old.type, new.type), new.type, old.type)
        return f"bool_or({back}::VARCHAR IS DISTINCT FROM {quote(old.name)}::VARCHAR)"

    (found,) = duck.rows(stage.db, f"SELECT {', '.join(starmap(is_changed, changing))} FROM {stage.name}")
    return [old.name for (old, _), is_lossy in zip(changing, found, strict=True) if is_lossy]


def _converted(value: str, old: str, new: str) -> str:
    """SQL for a value in another type, as dlt would store it. It is NULL if that type cannot hold it."""
    if old.endswith("[]") and new == "JSON":  # dlt writes a decimal as text, since JSON's numbers round
        texts = f"{value}::VARCHAR{'[]' * old.count('[')}"
        return f"to_json({texts if old.startswith('DECIMAL') else value})"
    through_text = f"TRY_CAST({value}::VARCHAR AS {new})"
    # A float keeps its shortest digits, so that 0.1 stays 0.1.
    return through_text if old in types.FLOATS else f"coalesce(TRY_CAST({value} AS {new}), {through_text})"


def _respell(
    staged: Staged, stage: Stage, copy: Copy, column: Column, identity: Sequence[Column], meanings: Meanings
) -> None:
    """Where the table's row spells the same value otherwise, give the staged row that spelling."""
    key, name = [each.name for each in identity], quote(column.name)
    stored = copy.rows([*identity, column], staged.plan.validity, RowSet(stage.name, key))
    own = f"(SELECT DISTINCT {names([*key, column.name])} FROM {stage.name} WHERE {name} NOTNULL)"
    differing = sets.without(own, stored, [*key, column.name])
    ours, found = stage.table(sets.among(differing, stored, key) if key else differing)
    if not found:
        return
    theirs = (
        f"(SELECT DISTINCT * FROM {sets.among(stored, ours, key) if key else stored} WHERE {name} NOTNULL)"
    )
    values = f"(SELECT {name} AS value FROM {ours} UNION SELECT {name} FROM {theirs})"
    table = meanings(stage, values)

    def with_meaning(rows: str) -> str:
        return f'(SELECT r.*, m.meaning AS "#meaning" FROM {rows} r JOIN {table} m ON r.{name} = m.value)'

    pairs = f"""(
        SELECT a.*, min(b.{name}) AS "#stored" FROM {with_meaning(ours)} a
        JOIN {with_meaning(theirs)} b ON {same([*key, "#meaning"], "a", "b")} GROUP BY ALL
    )"""
    stage.db.execute(
        f'UPDATE {stage.name} s SET {name} = p."#stored" FROM {stage.table(pairs)[0]} p '
        f"WHERE {same([*key, column.name], 's', 'p')}"
    )


def _ways_to_compare(kinds: set[str]) -> list[Meanings]:
    """dlt writes JSON anew, and its back ends give a 32-bit float different digits in a double."""
    if "JSON" in kinds:  # most often only the spaces differ, which is the quicker to find
        return [_without_spaces, _json_meanings]
    return [_as_floats] if "FLOAT" in kinds else []


def _as_floats(stage: Stage, values: str) -> str:
    return f"(SELECT value, TRY_CAST(value AS FLOAT) AS meaning FROM {values})"


def _without_spaces(stage: Stage, values: str) -> str:
    stripped = r"""array_to_string(regexp_extract_all(value, '(?:"(?:[^"\\]|\\.)*"|[^"\s])+'), '')"""
    return stage.table(f"(SELECT value, {stripped} AS meaning FROM {values})")[0]


def _json_meanings(stage: Stage, values: str) -> str:
    """In Python, since DuckDB's own functions for JSON would round numbers."""
    table = stage.spare_name()
    stage.db.execute(f"CREATE TABLE {table} (value VARCHAR, meaning VARCHAR)")
    with stage.workspace.cursor() as db:
        db.execute(f"SELECT value::VARCHAR FROM {values}")
        while texts := [text for (text,) in db.fetchmany(_TEXTS_AT_ONCE)]:
            data = pa.table({"value": texts, "meaning": list(map(json_meaning, texts))})
            with duck.registered(stage.db, data) as rows:
                stage.db.execute(f"INSERT INTO {table} FROM {rows}")
    return table


def json_meaning(text: str) -> str:
    """A digest that spaces, escapes, the order of keys and a number's spelling do not change."""

    def number(digits: str) -> decimal.Decimal:
        return decimal.Decimal(digits).normalize(_EXACT)

    try:
        value = json.loads(
            text, parse_int=number, parse_float=number, object_hook=lambda each: dict(sorted(each.items()))
        )
        plain = ascii([value])
    except (ValueError, ArithmeticError, RecursionError):  # such text equals only itself
        plain = ascii(text)
    return hashlib.sha256(plain.encode()).hexdigest()
