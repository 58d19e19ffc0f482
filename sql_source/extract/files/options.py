"""What a user can say about a file that the file does not say itself. The names are those of pandas."""

from __future__ import annotations

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from sql_source.core.errors import ConfigError, unknown

_PANDAS_TYPES = {
    "str": "VARCHAR",
    "object": "VARCHAR",
    "int": "BIGINT",
    "float": "DOUBLE",
    "float64": "DOUBLE",
}


@dataclass(frozen=True)
class ReaderOptions:
    format: str | None = None  # "csv", "jsonl" or "parquet"; by default the file's name tells
    encoding: str = "utf-8"
    sep: str | None = None
    quotechar: str = '"'
    escapechar: str | None = None
    skiprows: int | None = None  # lines above the header
    names: Sequence[str] = ()  # for a file that has no header
    na_values: Sequence[str] = ()
    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    dtype: Mapping[str, str] = field(default_factory=dict)  # DuckDB's types, by column

    @classmethod
    def plain(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Checked options, in a form that can be saved."""
        options = {"sep" if name == "delimiter" else name: value for name, value in given.items()}
        known = [option.name for option in fields(cls)]
        for name in options.keys() - known:
            raise unknown("reader option", name, known)
        if not isinstance(dtype := options.get("dtype", {}), Mapping):
            raise ConfigError("dtype must name the columns, such as dtype={'zip': 'VARCHAR'}.")
        for column, type_ in dtype.items():
            spelled = getattr(type_, "__name__", str(type_))
            options["dtype"] = {**options["dtype"], column: _PANDAS_TYPES.get(spelled, spelled)}
        if isinstance(options.get("na_values"), str):
            options["na_values"] = [options["na_values"]]
        cls(**options)
        return options

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> ReaderOptions:
        return cls(**cls.plain(given))

    def __post_init__(self) -> None:
        if self.format not in (None, "csv", "jsonl", "parquet"):
            raise unknown("format", self.format, ("csv", "jsonl", "parquet"))
        for name in ("sep", "quotechar", "escapechar", "decimal", "thousands"):
            if (value := getattr(self, name)) is not None and len(value) != 1:
                raise ConfigError(f"{name} must be one character, not {value!r}.")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise unknown("encoding", self.encoding, ("utf-8", "utf-16", "cp1252", "latin-1")) from None
