"""The names by which a check may call a column's type: the source's, DuckDB's and Python's."""

from __future__ import annotations

import re

from sql_source.checks.rules.fields import kind_of
from sql_source.core.schema import Column

# By DuckDB's name: its aliases in SQL, SQLAlchemy, NumPy, pandas, Arrow and Spark.
_ALIASES = {
    "BOOLEAN": "bool bool_ booleantype",
    "TINYINT": "int8 bytetype",
    "SMALLINT": "int16 int2 smallinteger shorttype",
    "INTEGER": "int int32 int4 integertype",
    "BIGINT": "int64 biginteger long longtype",
    "UTINYINT": "uint8",
    "USMALLINT": "uint16",
    "UINTEGER": "uint32",
    "UBIGINT": "uint64",
    "FLOAT": "real float4 float32 floattype",
    "DOUBLE": "float8 float64 doubleprecision double_precision doubletype",
    "DECIMAL": "numeric decimaltype",
    "VARCHAR": "str string text unicode utf8 object charactervarying stringtype",
    "BLOB": "bytes bytea binary varbinary largebinary binarytype",
    "DATE": "date32 datetime.date datetype",
    "TIME": "datetime.time",
    "TIMESTAMP": "datetime datetime64 datetime.datetime timestampwithouttimezone timestamptype",
    "TIMESTAMPTZ": "timestamp timestampwithtimezone datetime datetime64 datetime.datetime timestamptype",
    "INTERVAL": "timedelta timedelta64 datetime.timedelta",
    "JSON": "jsonb",
    "LIST": "array arraytype",
    "STRUCT": "dict structtype",
}
# Python's names, in this letter case, cover every width.
_PYTHON = {"int": "integer", "float": "float", "str": "text"}


def has_type(column: Column, name: str) -> bool:
    """A name with a size, such as VARCHAR(20), must match the size too."""
    if kind_of(column.type) in (_PYTHON.get(name), "null"):  # a column of nothing but nulls fits any type
        return True
    own = "LIST" if column.type.endswith("]") else re.sub(r"\(.*|_[NM]?S$", "", column.type)
    own = own.replace("TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ")
    known = {own, column.type, column.source_type, *_ALIASES.get(own, "").split()}
    known.add(re.sub(r"\(.*?\)| (COLLATE|CHARACTER SET) .*", "", column.source_type))
    if own == "DECIMAL":
        known.add(column.type.replace("DECIMAL", "NUMERIC"))
    return _squeezed(re.sub(r"\[[mun]?s(, .*)?\]$", "", name)) in set(map(_squeezed, known)) - {""}


def _squeezed(name: str) -> str:
    return name.replace(" ", "").lower()
