"""What every destination must do with the rows that leave the source."""

from __future__ import annotations

import hashlib

import pytest

from tests.destinations.lake import has_text
from tests.destinations.targets import TOTALS, only, orders

ARCHIVE = "SELECT id, total FROM orders__deleted ORDER BY ALL"


def tables(target):
    return {name for name in target.pipeline().dataset().tables if name.startswith("orders")}


def test_the_archive_grows_widens_and_outlives_a_refresh_until_it_is_purged(target, source):
    source.run("INSERT INTO orders VALUES (3, 30, '2020-01-01 00:00:00')")
    target.run(orders(source))
    source.run("DELETE FROM orders WHERE id = 3", "INSERT INTO orders VALUES (4, 4, '2024-01-01 10:06:00')")
    source.run("ALTER TABLE orders ADD COLUMN note TEXT DEFAULT 'x'")
    first = target.run(orders(source))
    source.run("UPDATE orders SET total = 2.5 WHERE id = 4")
    target.run(orders(source))
    source.run("DELETE FROM orders WHERE id = 4")
    second = target.run(orders(source))
    assert target.rows(TOTALS) == [(1, 10), (2, 20)]

    target.run(orders(source), refresh="drop_data")
    archive = "SELECT id, total::DOUBLE, note, _deleted_at NOTNULL, _load_id FROM orders__deleted ORDER BY id"
    assert target.rows(archive) == [(3, 30, None, True, first.load_id), (4, 2.5, "x", True, second.load_id)]
    assert target.pipeline().purge() == ["orders"]
    assert tables(target) == {"orders"}


def test_remove_keeps_no_archive(target, source):
    target.run(orders(source, on_delete="remove"))
    source.run("DELETE FROM orders WHERE id = 1")
    assert target.run(orders(source)).tables["orders"].rows_deleted == 1
    assert (target.rows(TOTALS), tables(target)) == ([(2, 20)], {"orders"})


def test_scd2_with_a_cursor_closes_a_deleted_row(target, source):
    history = {"write_disposition": {"disposition": "merge", "strategy": "scd2"}}
    target.run(orders(source, **history))
    source.run("DELETE FROM orders WHERE id = 1")
    target.run(orders(source, **history))
    assert target.rows("SELECT id, _dlt_valid_to IS NULL FROM orders ORDER BY id") == [(1, False), (2, True)]


def test_a_row_is_archived_under_its_masked_key_and_drop_takes_the_archive(target, source):
    def masked(key):
        return hashlib.sha256(str(key).encode()).hexdigest()

    def table():
        return orders(source).add_map(lambda row: row | {"id": masked(row["id"])})

    target.run(table())
    source.run("DELETE FROM orders WHERE id = 1")
    target.run(table())
    assert (target.rows(TOTALS), target.rows(ARCHIVE)) == ([(masked(2), 20)], [(masked(1), 10)])
    target.pipeline().drop("orders")
    assert tables(target) == set()


def test_a_table_beyond_audit_rows_has_its_keys_compared_in_rotation(target, source):
    source.run(*(f"INSERT INTO orders VALUES ({n}, {n}, '2020-01-01 00:00:00')" for n in (3, 4, 6, 7)))
    target.run(orders(source, audit_rows=3))
    source.run(
        "DELETE FROM orders WHERE id IN (3, 7)", "INSERT INTO orders VALUES (5, 5, '2019-01-01 00:00:00')"
    )
    deleted = [target.run(orders(source, audit_rows=3)).tables["orders"].rows_deleted for _ in range(2)]
    assert deleted == [1, 1]
    assert target.rows(TOTALS) == sorted(source.rows("SELECT id, total FROM orders"))
    assert target.rows(ARCHIVE) == [(3, 3), (7, 7)]


@only("disk")
@pytest.mark.parametrize("ending", ["mask", "purge", "refresh", "repair", "drop"])
def test_no_replaced_file_keeps_a_clear_value(target, source, project, ending):
    def hide(row):
        return row | {"email": "#"}

    def has_clear_value():
        return has_text(project / "lake", "@clear")

    def table():
        return orders(source, on_delete="archive" if ending == "purge" else None, write_disposition="merge")

    source.run("ALTER TABLE orders ADD COLUMN email TEXT DEFAULT 'a@clear'")
    target.run(table())
    source.run("UPDATE orders SET total = 21 WHERE id = 2")
    target.run(table())
    if ending != "mask":
        source.run("DELETE FROM orders WHERE id = 1")
    warnings = target.run(table().add_map(hide)).tables["orders"].warnings
    assert (
        has_clear_value() == any("before they were masked" in each for each in warnings) == (ending != "mask")
    )
    if ending == "refresh":
        target.run(table().add_map(hide), refresh="drop_data")
    elif ending == "repair":
        target.pipeline().reconcile(table().add_map(hide), repair=True)
    elif ending != "mask":
        getattr(target.pipeline(), ending)("orders")
    assert not has_clear_value()
