"""Have DuckDB read JSON objects, one on each line or all in one array, with each key as a column."""

from __future__ import annotations

from pathlib import Path

from sql_source.core import duck, naming, types
from sql_source.core.duck import literal, quote
from sql_source.extract.files import text_types
from sql_source.extract.files.options import ReaderOptions
from sql_source.extract.files.text_types import Cells


def cells(db: duck.Connection, path: Path, options: ReaderOptions) -> Cells:
    """May raise ValueError."""
    with path.open("ab") as copy:
        copy.write(b"\n")  # or another of DuckDB's threads takes the last row, and may deliver it first
    objects = f"read_json_objects({literal(str(path))}, format = 'auto', maximum_object_size = {2**26})"
    if duck.scalar(db, f"SELECT bool_or(json_type(json) != 'OBJECT') FROM {objects}"):
        raise ValueError("it has a row that is not an object. Write one JSON object on each line")
    entries = (
        "unnest(json_keys(json)) k, unnest(json_type(json, '$.*')) t, unnest(range(len(json_keys(json)))) n"
    )
    query = f"SELECT k, list(DISTINCT t) FROM (SELECT {entries} FROM {objects}) GROUP BY k ORDER BY min(n), k"
    seen = {key: set(kinds) for key, kinds in db.execute(query).fetchall()}
    if not seen:
        raise ValueError("it is empty. Write one JSON object on each line")
    names = naming.assign(seen, lambda key: key or "unnamed", {})
    nested = [key for key in seen if seen[key] & {"OBJECT", "ARRAY"}]

    def value(key: str) -> str:
        pointer = literal("/" + key.replace("~", "~0").replace("/", "~1"))
        return f"nullif((json -> {pointer})::VARCHAR, 'null')" if key in nested else f"json ->> {pointer}"

    values = ", ".join(f"{value(key)} AS {quote(names[key])}" for key in seen)
    sql = f"(SELECT {values} FROM {objects})"
    found = text_types.infer(db, sql, [names[key] for key in seen], options)
    for key, kinds in seen.items():
        if key in nested:
            found[names[key]] = "JSON"
        elif "VARCHAR" in kinds and found[names[key]] not in types.MOMENTS:
            found[names[key]] = "VARCHAR"  # "7" is text, but JSON has no other way to write a date
    return Cells(sql, found, options)
