from __future__ import annotations

import pyarrow as pa
import pytest

from sql_source.core import types


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("TINYINT", "UTINYINT", ["SMALLINT"]),
        ("BIGINT", "UBIGINT", ["DECIMAL(20,0)"]),
        ("BOOLEAN", "INTEGER", ["INTEGER"]),
        ("INTEGER", "DECIMAL(5,2)", ["DECIMAL(12,2)"]),
        ("DECIMAL(38,0)", "DECIMAL(5,2)", ["DECIMAL(38,2)", "VARCHAR"]),
        ("FLOAT", "DOUBLE", ["DOUBLE"]),
        ("BIGINT", "DOUBLE", ["DOUBLE", "VARCHAR"]),
        ("DATE", "TIMESTAMP", ["TIMESTAMP", "VARCHAR"]),
        ("INTEGER[]", "BIGINT[]", ["BIGINT[]"]),
        ("INTEGER[]", "INTEGER[][]", ["VARCHAR"]),
        ("VARCHAR", "BLOB", ["BLOB"]),
        ("UUID", "DATE", ["VARCHAR"]),
    ],
)
def test_unions(a, b, expected):
    assert types.unions(a, b) == types.unions(b, a) == expected


@pytest.mark.parametrize("type_", [*types.NATIVE, "DECIMAL(38,38)", "DATE[][]"])
def test_a_type_comes_back_from_arrow(type_):
    assert types.from_arrow(types.to_arrow(type_)) == type_


@pytest.mark.parametrize(
    ("arrow", "expected"),
    [
        (pa.dictionary(pa.int8(), pa.large_string()), "VARCHAR"),
        (pa.decimal256(50, 2), "VARCHAR"),
        (pa.list_(pa.struct({"a": pa.int8()})), "JSON"),
        (pa.timestamp("s", "Asia/Tokyo"), types.TIMESTAMPTZ),
    ],
)
def test_from_arrow(arrow, expected):
    assert types.from_arrow(arrow) == expected
