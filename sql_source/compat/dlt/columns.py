"""dlt's `columns` hints. Keys and markers become our own hints, and data types become conversions."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import pyarrow as pa

from sql_source.core import duck, types
from sql_source.core.change_set import ChangeSet
from sql_source.core.chunk import Chunk
from sql_source.core.errors import CheckFailed, ConfigError, unknown
from sql_source.core.schema import Column
from sql_source.sources.source import ScanOptions, TableSource, WrappedSource
from sql_source.sources.values import fit

ColumnHints = dict[str, dict[str, Any]]

_TYPES = {
    "text": "VARCHAR",
    "bigint": "BIGINT",
    "double": "DOUBLE",
    "decimal": "DECIMAL(38,9)",
    "wei": "DECIMAL(38,0)",
    "bool": "BOOLEAN",
    "timestamp": types.TIMESTAMPTZ,
    "date": "DATE",
    "time": "TIME",
    "binary": "BLOB",
    "json": "JSON",
}
TAKEN = (
    *("name", "data_type", "precision", "scale", "timezone", "nullable"),
    *("primary_key", "merge_key", "hard_delete", "dedup_sort"),
)
# They describe a column, or lay out its table.
NO_EFFECT = (
    "description",
    "partition",
    "cluster",
    "sort",
    "unique",
    "row_key",
    "parent_key",
    "root_key",
    "variant",
)


def parsed(columns: Any) -> ColumnHints:
    """The hints by column, from a dict of them or a list in which each has a name."""
    try:
        pairs = (
            columns.items() if isinstance(columns, Mapping) else [(each["name"], each) for each in columns]
        )
        found = {name: dict(hints) for name, hints in pairs}
    except (TypeError, ValueError, KeyError):
        raise ConfigError('Give columns as a dict, such as {"total": {"data_type": "decimal"}}.') from None
    for hints in found.values():
        for key in hints.keys() - {*TAKEN, *NO_EFFECT}:
            if not key.startswith("x-"):
                raise unknown("column hint", key, TAKEN)
        if hints.get("data_type") not in (None, *_TYPES):
            raise unknown("data_type", hints["data_type"], _TYPES)
        if hints.get("dedup_sort") not in (None, "asc", "desc"):
            raise unknown("dedup_sort", hints["dedup_sort"], ("asc", "desc"))
    return found


def as_hints(columns: ColumnHints) -> dict[str, Any]:
    """The fields of `Hints` that these set."""

    def having(hint: str, at_most_one: bool = False) -> list[str]:
        names = [name for name, hints in columns.items() if hints.get(hint)]
        if at_most_one and len(names) > 1:
            raise ConfigError(f"Only one column can have {hint}. Choose among {', '.join(names)}.")
        return names

    directions = {"desc": "rising", "asc": "falling"}
    orders = [(name, directions[columns[name]["dedup_sort"]]) for name in having("dedup_sort", True)]
    return {
        "primary_key": having("primary_key") or None,
        "merge_key": having("merge_key") or None,
        "delete_marker": next(iter(having("hard_delete", True)), None),
        "version_order": next(iter(orders), None),
    }


def data_type(type_: str) -> str:
    """dlt's name for one of our types."""
    if type_ in types.INTEGERS or type_ in types.FLOATS:
        return "bigint" if type_ in types.INTEGERS else "double"
    if type_.endswith("[]"):
        return "json"
    if type_.startswith(("DECIMAL", "TIMESTAMP")):
        return "decimal" if type_.startswith("DECIMAL") else "timestamp"
    return next((name for name, ours in _TYPES.items() if ours == type_), "text")


def described(columns: Iterable[Column]) -> ColumnHints:
    return {each.name: {"name": each.name, "data_type": data_type(each.type)} for each in columns}


class TypedSource(WrappedSource):
    """Converts columns to their hinted types, after the maps. One of the hinted kind is left alone."""

    def __init__(self, inner: TableSource, columns: ColumnHints) -> None:
        super().__init__(inner)
        self._columns = columns

    def changes(self, options: ScanOptions) -> ChangeSet:
        # Workers would judge the values as they were read.
        changes = self.inner.changes(replace(options, worker_checks=None))
        plan, loaded = changes.plan, options.loaded
        if plan.merges and plan.cursor:
            self._refuse_text_order(changes.schema.column(plan.cursor))
        key = map(changes.schema.column, plan.key or plan.key_and_cursor)
        converted = {column.name for column in key if self._type_for(column)}
        if changes.audit and loaded and converted.intersection(loaded.unchanged_columns):
            # The audit would look for the loaded key 7 in the source, miss "007", and delete its row.
            unchanged = set(loaded.unchanged_columns) - converted
            return self.changes(replace(options, loaded=replace(loaded, unchanged_columns=unchanged)))
        return replace(changes, chunks=self._typed(changes.chunks))

    def _type_for(self, column: Column) -> str | None:
        return _hinted_type(column, self._columns.get(column.name, {}))

    def _refuse_text_order(self, cursor: Column) -> None:
        is_number = data_type(cursor.type) in ("bigint", "decimal", "double")
        if is_number and self._columns.get(cursor.name, {}).get("data_type") == "text":
            raise ConfigError(
                f"{cursor.name} tells which row of a key is the newest, and as text 9 would come after 10. "
                "Remove its data_type hint."
            )

    def _typed(self, chunks: Generator[Chunk, None, None]) -> Generator[Chunk, None, None]:
        with closing(chunks):
            for chunk in chunks:
                data, columns = chunk.data, list(chunk.columns)
                for place, column in enumerate(chunk.columns):
                    if type_ := self._type_for(column):
                        data = data.set_column(
                            place, column.name, _converted(data[place], column.name, type_)
                        )
                        columns[place] = Column(column.name, type_, column.source_name)
                yield replace(chunk, data=data, columns=tuple(columns))


def _hinted_type(column: Column, hints: Mapping[str, Any]) -> str | None:
    """The type that a column must get, if it must change."""
    kind, zone = hints.get("data_type") or data_type(column.type), hints.get("timezone")
    if kind == "timestamp" and zone is not None and zone != (column.type == types.TIMESTAMPTZ):
        return types.TIMESTAMPTZ if zone else "TIMESTAMP"
    if kind == data_type(column.type):
        return None
    if kind == "decimal" and hints.get("precision"):
        return f"DECIMAL({min(int(hints['precision']), types.MAX_DIGITS)},{int(hints.get('scale') or 0)})"
    return "TIMESTAMP" if kind == "timestamp" and zone is False else _TYPES[kind]


def _converted(values: pa.ChunkedArray, name: str, type_: str) -> pa.Array:
    text = "CAST(v AS VARCHAR)"
    if type_ in types.INTEGERS and (pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)):
        text = f"CAST(CASE WHEN v = trunc(v) THEN TRY_CAST(v AS {type_}) END AS VARCHAR)"
    converted = fit.fit(duck.compute(text, v=values).column(0).combine_chunks(), type_)
    if converted.null_count > values.null_count:
        raise CheckFailed(
            f"Some values of {name} do not fit {type_}, which its columns hint asks for. "
            "Change or remove the hint, or convert the values in a map."
        )
    return converted
