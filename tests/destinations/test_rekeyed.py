"""No destination holds a row under two keys."""

import pytest

import sql_source as dlt
from tests.destinations.targets import orders


@pytest.fixture
def named(sqlite):
    sqlite.run("CREATE TABLE orders (id TEXT COLLATE NOCASE PRIMARY KEY, at DATE, tags JSON, price REAL)")
    sqlite.run("INSERT INTO orders VALUES ('a', '2024-01-01', '[1]', 0.1), ('b', '2024-01-01', NULL, 2)")
    return sqlite


def test_a_key_in_another_letter_case_replaces_its_row(target, named):
    target.run(orders(named))
    named.run("UPDATE orders SET id = 'A' WHERE id = 'a'")
    target.run(orders(named))
    assert target.rows("SELECT id FROM orders ORDER BY id") == [("A",), ("b",)]


def test_a_new_salt_is_refused(target, named):
    def run(salt):
        return target.run(orders(named).add_map(lambda row: row | {"id": salt + row["id"]}))

    assert [run("old").tables["orders"].rows_loaded for _ in range(2)] == [2, 0]
    with pytest.raises(dlt.ConfigError, match="another id"):
        run("new")
