"""SQL expressions for splitters and samplers, written to give the same value in every database."""

from __future__ import annotations

import datetime as dt
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core import types
from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.dialects.base import UNSIZED
from sql_source.sources.sql.reader import Reader
from sql_source.sources.sql.selection import Expression, Selection, bound
from sql_source.sources.values import fit

CLOCK = ("year", "month", "day", "hour", "minute", "second")
# MySQL takes an unknown function for a stored one: missing, not granted, or in no chosen database.
_NO_SUCH_FUNCTION = (1305, 1370, 1046)


def digest(database: Database, text: Expression) -> Expression:
    """A text's hash in 32 hexadecimal digits: its MD5, or the end of its SHA-256 where MD5 is lacking."""
    if _has_md5(database):
        return sa.func.md5(text, type_=sa.Text)
    return sa.func.right(sa.func.sha2(text, 256), 32, type_=sa.Text)


def _has_md5(database: Database) -> bool:
    """MySQL 9.6 moved MD5 to a component that is not installed by default."""
    sql: Any = database.engine.dialect
    if sql.name != "mysql" or sql.is_mariadb or sql.server_version_info < (9, 6):
        return True
    with database.connect("look for its hash functions") as connection:
        try:
            connection.execute(sa.select(sa.func.md5("")))
        except sa.exc.DBAPIError as error:
            if error.orig and error.orig.args[0] in _NO_SUCH_FUNCTION:
                return False
            raise
    return True


@dataclass(frozen=True)
class SourceField:
    """One column of a selection."""

    database: Database
    selection: Selection
    name: str

    @functools.cached_property
    def column(self) -> Column:
        column = self.selection.schema.column(self.name)
        may_lack_unit = column.type in types.MOMENTS and not column.unit
        is_doubtful = column.name in self.database.dialect.doubtful(self.selection)
        if column.type.startswith(UNSIZED) or (may_lack_unit and is_doubtful):
            return Reader(self.database).sized(self.selection, [column.name]).schema.column(column.name)
        return column

    @property
    def sql(self) -> Expression:
        return self.selection.column(self.column.name)

    @property
    def verbatim(self) -> Expression:
        return self.database.dialect.verbatim(self.sql, self.column)

    def value_of(self, verbatim: Any) -> Any:
        """The value as a read gives it, or else its text."""
        dialect = self.database.dialect
        try:
            value = dialect.convert(dialect.to_array([verbatim], self.column), self.column)[0].as_py()
        except (OverflowError, ValueError):  # such as a date of `infinity`
            value = None
        return fit.to_text(verbatim) if value is None or value != value else value

    def whole_number(self) -> Expression:
        size = types.digits(self.column.type)
        if not size or size[1] or self.column.type == "BOOLEAN":
            raise self._unsuited("whole numbers")
        return sa.type_coerce(self.sql, sa.BigInteger)

    def date_part(self, part: str) -> Expression:
        if self.column.type not in (*types.MOMENTS, "VARCHAR"):
            raise self._unsuited("dates or times")
        return sa.type_coerce(self.database.dialect.date_part(part, self.sql, self.column), sa.BigInteger)

    def stamp(self, parts: Sequence[str]) -> Expression:
        """Some parts of a time as one number: 2025, 1 and 31 are 20250131."""
        return functools.reduce(lambda number, part: number * 100 + part, map(self.date_part, parts))

    def digest(self) -> Expression:
        """Databases print times, fractions and booleans differently, so those are hashed as integers."""
        value, type_ = self.sql, self.column.type
        if type_ in types.MOMENTS:
            value = self.stamp(CLOCK)
        elif type_ == "BOOLEAN":
            value = sa.cast(value, sa.Integer)
        elif types.is_number(type_) and (scale := (types.digits(type_) or (0, 4))[1]):
            value = sa.cast(sa.func.round(value * 10 ** min(scale, 4)), sa.BigInteger)
        return digest(self.database, sa.cast(value, sa.Text))

    def hash(self, digits: int) -> Expression:
        """The last digits of the digest."""
        return sa.func.substr(self.digest(), 33 - digits, digits)

    def compare(self, compare: Any, moment: dt.date) -> Expression:
        """A comparison with a time in UTC, which an index can serve."""
        if isinstance(moment, dt.datetime) and self.column.type == types.TIMESTAMPTZ:
            moment = moment.replace(tzinfo=dt.timezone.utc)
        return self.database.dialect.compare(self.sql, self.column, compare, moment)

    def is_in(self, values: Sequence[Any]) -> Expression:
        type_, given = self.column.type, [value for value in values if value is not None]
        found: list[Expression]
        if type_ in types.MOMENTS:
            moments = fit.fit(pa.array(map(str, given), pa.string()), type_).to_pylist()
            if None in moments:
                raise ConfigError(f"{given[moments.index(None)]!r} is not a time. Write it as 2025-01-31.")
            found = [self.compare(operator.ge, each) & self.compare(operator.le, each) for each in moments]
        elif type_ == "VARCHAR":
            found = [self.verbatim.in_([bound(str(value)) for value in given])]
        else:
            found = [self.sql.in_(list(map(self.database.dialect.parameter, given)))]
        return sa.or_(*found, self.sql.is_(None) if None in values else sa.false())

    def _unsuited(self, wanted: str) -> ConfigError:
        where = f"{self.column.name} in {self.selection.schema.name}"
        return ConfigError(f"{where} is {self.column.type}. Choose a column of {wanted}.")
