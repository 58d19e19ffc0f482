"""Options for parsing a file, under the names that pandas uses."""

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
    skiprows: int | Sequence[int] | None = (
        None  # how many lines stand above the header, or which to leave out
    )
    names: Sequence[str] = ()  # for a file that has no header
    na_values: Sequence[str] = ()
    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    dtype: Mapping[str, str] = field(default_factory=dict)  # DuckDB's types, by column

    @property
    def skipped_lines(self) -> Sequence[int]:
        """Counted from 0."""
        return range(self.skiprows) if isinstance(self.skiprows, int) else self.skiprows or ()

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
            type_name = getattr(type_, "__name__", str(type_))
            options["dtype"] = {**options["dtype"], column: _PANDAS_TYPES.get(type_name, type_name)}
        if isinstance(options.get("na_values"), str):
            options["na_values"] = [options["na_values"]]
        if isinstance(options.get("skiprows"), tuple | range):
            options["skiprows"] = list(options["skiprows"])
        cls(**options)
        return options

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> ReaderOptions:
        return cls(**cls.plain(given))

    def to_json(self) -> dict[str, Any]:
        return {
            "format": self.format,
            "encoding": self.encoding,
            "sep": self.sep,
            "quotechar": self.quotechar,
            "escapechar": self.escapechar,
            "skiprows": self.skiprows,
            "names": list(self.names),
            "na_values": list(self.na_values),
            "decimal": self.decimal,
            "thousands": self.thousands,
            "date_format": self.date_format,
            "dtype": dict(self.dtype),
        }

    def matches(self, stored: Mapping[str, Any] | str | None) -> bool:
        """Whether a saved position holds these options, as `to_json` or as the text of older versions."""
        if not isinstance(stored, str):
            return stored == self.to_json()
        return stored == (
            f"ReaderOptions(format={self.format!r}, encoding={self.encoding!r}, sep={self.sep!r}, "
            f"quotechar={self.quotechar!r}, escapechar={self.escapechar!r}, skiprows={self.skiprows!r}, "
            f"names={self.names!r}, na_values={self.na_values!r}, decimal={self.decimal!r}, "
            f"thousands={self.thousands!r}, date_format={self.date_format!r}, dtype={self.dtype!r})"
        )

    def __post_init__(self) -> None:
        if self.format not in (None, "csv", "jsonl", "parquet"):
            raise unknown("format", self.format, ("csv", "jsonl", "parquet"))
        for name in ("sep", "quotechar", "escapechar", "decimal", "thousands"):
            if (value := getattr(self, name)) is not None and len(value) != 1:
                raise ConfigError(f"{name} must be one character, not {value!r}.")
        lines = self.skiprows if isinstance(self.skiprows, list) else [self.skiprows or 0]
        if not all(isinstance(line, int) and line >= 0 for line in lines):
            raise ConfigError(f"skiprows must be a number of lines or a list of them, not {self.skiprows!r}.")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise unknown("encoding", self.encoding, ("utf-8", "utf-16", "cp1252", "latin-1")) from None
