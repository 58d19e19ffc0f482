"""Have DuckDB read JSON objects, one on each line or all in one array, with each key as a column."""

from __future__ import annotations

import uuid
from pathlib import Path

from sql_source.core import duck, naming, types
from sql_source.core.duck import literal, quote
from sql_source.sources.files import text_types
from sql_source.sources.files.notation import Notation
from sql_source.sources.files.options import ReaderOptions
from sql_source.sources.files.text_types import DATES_DOUBT, NO_VALUES, Cells, EmptyFile, FileColumn

_MIXED_DOUBT = "Some of its values are strings, and others are not. Mend them, or give dtype."
_STRING = r'"(?:[^"\\]|\\.)*"'
_LONG_NUMBER = r"-?[\d.]{17,}(?:[eE][-+]?\d+)?|-?[\d.]+[eE]-\d{3,}"  # a double may not hold it


def cells(db: duck.Connection, path: Path, options: ReaderOptions) -> Cells:
    """The file's values as a relation of text. Raises ValueError if it cannot be parsed."""
    with path.open("ab") as copy:
        copy.write(b"\n")  # or another of DuckDB's threads takes the last row, and may deliver it first
    objects = f"read_json_objects({literal(str(path))}, format = 'auto', maximum_object_size = {2**26})"
    has_long_numbers = _check(db, objects)
    seen = _keys(db, objects)
    if not seen:
        raise EmptyFile("it is empty. Write one JSON object on each line")
    names = naming.assign(seen, lambda key: key or "unnamed", {})
    nested = [key for key in seen if seen[key] & {"OBJECT", "ARRAY"}]
    tag = uuid.uuid4().hex
    if has_long_numbers:  # quoting is slow, so it is done once for all scans
        quoted = literal(str(path.with_suffix(".parquet")))
        db.execute(f"COPY {_with_long_numbers_quoted(objects, tag)} TO {quoted}")
        objects = f"read_parquet({quoted})"

    def value(key: str) -> str:
        pointer = literal("/" + key.replace("~", "~0").replace("/", "~1"))
        if key in nested:
            text = f"nullif((json -> {pointer})::VARCHAR, 'null')"
            return rf"""regexp_replace({text}, '"{tag}([^"]*)"', '\1', 'g')""" if has_long_numbers else text
        return f"replace(json ->> {pointer}, '{tag}', '')" if has_long_numbers else f"json ->> {pointer}"

    values = ", ".join(f"{value(key)} AS {quote(names[key])}" for key in seen)
    sql = f"(SELECT {values} FROM {objects})"
    found = text_types.infer(db, sql, [names[key] for key in seen], Notation(date_format=options.date_format))
    for key, kinds in seen.items():
        column = found[names[key]]
        if key in nested:
            found[column.name] = FileColumn(column.name, "JSON")
        elif "VARCHAR" in kinds and column.type not in (*types.MOMENTS, NO_VALUES):
            # "7" is text, but JSON has no other way to write a date.
            doubt = column.doubt if column.doubt == DATES_DOUBT else ""
            doubt = _MIXED_DOUBT if kinds - {"VARCHAR", "NULL"} else doubt
            found[column.name] = FileColumn(column.name, "VARCHAR", column.notation, doubt=doubt)
    return Cells(sql, found)


def _check(db: duck.Connection, objects: str) -> bool:
    """Refuse rows that have no one value for each column. Returns whether some row may have a long number."""
    tests = (
        "json_type(json) != 'OBJECT'",
        "len(json_keys(json)) > list_unique(json_keys(json))",
        f"regexp_matches(json, '{_LONG_NUMBER}')",
    )
    query = f"SELECT {', '.join(f'bool_or({test})' for test in tests)} FROM {objects}"
    ((has_others, has_repeats, has_long_numbers),) = duck.rows(db, query)
    if has_others:
        raise ValueError("it has a row that is not an object. Write one JSON object on each line")
    if has_repeats:
        raise ValueError("it has an object with the same key twice. Keep one of the two")
    return bool(has_long_numbers)


def _keys(db: duck.Connection, objects: str) -> dict[str, set[str]]:
    """The JSON types of each key's values."""
    entries = (
        "unnest(json_keys(json)) k, unnest(json_type(json, '$.*')) t, unnest(range(len(json_keys(json)))) n"
    )
    query = f"SELECT k, list(DISTINCT t) FROM (SELECT {entries} FROM {objects}) GROUP BY k ORDER BY min(n), k"
    return {key: set(kinds) for key, kinds in duck.rows(db, query)}


def _with_long_numbers_quoted(objects: str, tag: str) -> str:
    """DuckDB's JSON functions take numbers as doubles, so a long one passes them as a tagged string."""
    # Strings are matched so that digits in them stay. Each gains an empty tagged string, which then goes.
    tagged = rf"""regexp_replace(json, '({_STRING})|({_LONG_NUMBER})', '\1"{tag}\2"', 'g')"""
    quoted = f"""replace({tagged}, '"{tag}"', '')"""
    return (
        f"(SELECT if(regexp_matches(json, '{_LONG_NUMBER}'), {quoted}, json::VARCHAR) AS json FROM {objects})"
    )
