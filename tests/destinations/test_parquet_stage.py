"""A large first load or replace, which is staged as Parquet files."""

from __future__ import annotations

import datetime as dt

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sql_source as dlt
from sql_source.core import duck, types
from sql_source.core.schema import Column
from sql_source.workspace import parquet_stage
from tests.destinations.lake import listed
from tests.destinations.targets import TOTALS, only, orders
from tests.destinations.test_contract import EXTREME, ORDINARY

both = only("disk", "sqlite")


ROWS = 32_000  # with their padding, enough for a row group
PADDING = "x" * 140


@pytest.fixture
def source(sqlite):
    """Three chunks of orders, in which each total is ten times the id."""
    sqlite.run(
        "CREATE TABLE orders (id INTEGER PRIMARY KEY, total INTEGER, at INTEGER, padding TEXT)",
        f"WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT {3 * ROWS}) "
        f"INSERT INTO orders SELECT i, 10 * i, i, '{PADDING}' FROM n",
    )
    return sqlite


def totals(first=1):
    return [(n, 10 * n) for n in range(first, 3 * ROWS + 1)]


def assert_written_by_arrow(target, project):
    """DuckDB writes the files of an ordinary stage."""
    if target.kind == "disk":
        files = listed(project / "lake" / target.dataset / "orders")
        assert {"arrow" in pq.read_metadata(file).created_by for file in files} == {True}


@both
def test_its_files_are_published_as_they_are_and_can_be_merged_into(target, source, project, monkeypatch):
    monkeypatch.setattr(parquet_stage, "FILE_BYTES", 0)  # a file for each row group
    target.run(orders(source))
    assert_written_by_arrow(target, project)
    source.run(f"UPDATE orders SET total = 21, at = {4 * ROWS} WHERE id = 2")
    target.run(orders(source))
    assert target.rows(TOTALS) == [(1, 10), (2, 21), *totals(3)]


@both
def test_values_stay_exact(target, project):
    plain = (*types.INTEGERS, *types.FLOATS, *types.MOMENTS, "BOOLEAN", "VARCHAR", "BLOB")
    values = {t: v for t, v in ORDINARY.items() if t in plain or t in ("DECIMAL(38,10)", "DECIMAL(38,38)")}
    values |= {"DECIMAL(9,2)": ["-1.5"], "DECIMAL(18,0)": ["9" * 18]}
    if target.kind == "disk":  # Delta lacks these, so DuckDB would write the files again
        values = {t: v for t, v in values.items() if not t.startswith("U") and t != "TIMESTAMP_NS"}
    for type_, value, refusing in EXTREME:
        if type_ in values and target.kind not in refusing:
            values[type_] = [*values[type_], value]
    columns = [Column(f"c{place}", type_) for place, type_ in enumerate(values)]
    sent = duck.values(columns, zip(*([*v, *[None] * 12][:12] for v in values.values()), strict=True))
    sent = f"(SELECT s.*, '{PADDING}' AS padding FROM {sent} s, range(3000))"
    as_text = "SELECT *, count(*) FROM (SELECT COLUMNS(*)::VARCHAR FROM {}) GROUP BY ALL ORDER BY ALL".format
    with duck.connect() as db:
        target.run(duck.to_arrow(db, f"FROM {sent}"), table_name="orders")
        assert target.rows(as_text("orders")) == duck.rows(db, as_text(sent))
    assert_written_by_arrow(target, project)
    if target.kind == "disk":
        double = columns[list(values).index("DOUBLE")].name
        assert target.rows(f"SELECT count(*) FROM orders WHERE {double} = 'nan'") == [(3000,)]


@both
@pytest.mark.parametrize(("later", "found"), [(2.5, 2.5), (None, None), (dt.time(1), "01:00:00")])
def test_a_chunk_of_another_shape_moves_the_earlier_ones_to_a_table(target, source, later, found):
    changed_ids = set()

    def changed(rows):
        """Change the first chunk that follows a whole row group."""
        if changed_ids or rows["id"][0].as_py() <= ROWS:
            return rows
        changed_ids.update(rows["id"].to_pylist())
        return rows.set_column(1, "total", pa.array([later] * len(rows)))

    target.run(orders(source, None, chunk_size=ROWS, backend="pyarrow").add_map(changed))
    assert ROWS < max(changed_ids) < 3 * ROWS
    convert = str if isinstance(found, str) else int
    assert target.rows(TOTALS) == [(n, found if n in changed_ids else convert(t)) for n, t in totals()]


@both
def test_checks_run_before_anything_is_published(target, source, project):
    source.run(
        "CREATE TABLE other AS SELECT total, padding FROM orders", "INSERT INTO other VALUES (10, NULL)"
    )
    clashing = dlt.sql_table(source.url, table="other").expect_column_values_to_be_unique("total")
    with pytest.raises(dlt.CheckFailed, match=r"2 of 96,001 rows are unexpected\. First: total=10, total=10"):
        target.run(clashing)
    assert "other" not in target.pipeline().dataset().tables
    assert list(project.glob("lake/*/other/*")) == []
    target.run(orders(source).expect_column_values_to_be_between("total", 15, on_fail="quarantine"))
    assert target.rows(TOTALS) == totals(2)


@both
def test_it_can_be_sorted(target, source):
    backwards = dlt.sources.incremental("at", row_order="desc")
    target.run(dlt.sql_table(source.url, table="orders", incremental=backwards))
    assert target.rows("SELECT id, total FROM orders") == totals()[::-1]
