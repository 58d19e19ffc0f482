"""A large first load or replace, which is staged as Parquet files."""

from __future__ import annotations

import datetime as dt

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sql_source as dlt
from sql_source.core import duck
from sql_source.core.schema import Column
from sql_source.stores import draft
from tests.destinations.targets import TOTALS, only, orders
from tests.destinations.test_contract import EXTREME, ORDINARY
from tests.destinations.test_files import listed

pytestmark = only("disk", "sqlite")


@pytest.fixture(autouse=True)
def _a_file_for_each_chunk(monkeypatch):
    monkeypatch.setattr(draft, "_MOST_BYTES", 0)
    monkeypatch.setattr(draft, "FILE_BYTES", 0)


def test_its_files_are_published_as_they_are_and_can_be_merged_into(target, source, project):
    target.run(orders(source, chunk_size=1).add_map(lambda row: row))
    if target.kind == "disk":
        for file in listed(project / "lake" / target.dataset):
            assert "arrow" in pq.read_metadata(file).created_by
    source.run("UPDATE orders SET total = 21 WHERE id = 2")
    target.run(orders(source).add_map(lambda row: row))
    assert target.rows(TOTALS) == [(1, 10), (2, 21)]


def test_values_stay_exact(target):
    values = {
        t: v for t, v in ORDINARY.items() if t in draft._PLAIN or t in ("DECIMAL(38,10)", "DECIMAL(38,38)")
    }
    values |= {"DECIMAL(9,2)": ["-1.5"], "DECIMAL(18,0)": ["9" * 18]}
    for type_, value, refusing in EXTREME:
        if type_ in values and target.kind not in refusing:
            values[type_] = [*values[type_], value]
    columns = [Column(f"c{place}", type_) for place, type_ in enumerate(values)]
    sent = duck.values(columns, zip(*([*v, *[None] * 12][:12] for v in values.values()), strict=True))
    spelled = "SELECT COLUMNS(*)::VARCHAR FROM {} ORDER BY ALL".format
    with duck.connect() as db:
        target.run(duck.to_arrow(db, f"FROM {sent}"), table_name="t")
        assert target.rows(spelled("t")) == duck.rows(db, spelled(sent))
    if target.kind == "disk":
        double = columns[list(values).index("DOUBLE")].name
        assert target.rows(f"SELECT count(*) FROM t WHERE {double} = 'nan'") == [(1,)]


@pytest.mark.parametrize(("later", "found"), [(2.5, 2.5), (None, None), (dt.time(1), "01:00:00")])
def test_a_chunk_of_another_shape_takes_the_earlier_ones_to_the_stage(target, source, later, found):
    source.run("INSERT INTO orders VALUES (3, 30, NULL), (4, 40, NULL)")

    def changed(rows):
        return pa.table({"id": rows["id"], "total": [later] if rows["id"][0].as_py() == 3 else rows["total"]})

    target.run(orders(source, None, chunk_size=1, backend="pyarrow").add_map(changed))
    spell = str if isinstance(found, str) else int
    assert target.rows(TOTALS) == [(1, spell(10)), (2, spell(20)), (3, found), (4, spell(40))]


def test_checks_judge_it_before_anything_is_published(target, source, project):
    source.run("CREATE TABLE other AS SELECT total FROM orders", "INSERT INTO other VALUES (10)")
    clashing = dlt.sql_table(source.url, table="other").expect_column_values_to_be_unique("total")
    with pytest.raises(dlt.CheckFailed, match=r"2 of 3 rows are unexpected\. First: total=10, total=10"):
        target.run(clashing)
    assert "other" not in target.pipeline().dataset().tables
    assert list(project.glob("lake/*/other/*")) == []
    target.run(orders(source).expect_column_values_to_be_between("total", 15, on_fail="quarantine"))
    assert target.rows(TOTALS) == [(2, 20)]


def test_it_can_be_sorted(target, source):
    backwards = dlt.sources.incremental("at", row_order="desc")
    target.run(dlt.sql_table(source.url, table="orders", incremental=backwards))
    assert target.rows("SELECT id FROM orders") == [(2,), (1,)]
