"""A lake in each format of its catalog must open whole, and go on from where it stopped.

A folder in `lakes/` is never changed. For a new format, add one:
`python -m tests.destinations.test_lake_formats tests/destinations/lakes/catalog-N`.
"""

from __future__ import annotations

import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

import sql_source as dlt
from sql_source.destinations.lake import catalog
from tests.destinations.lake import outside
from tests.destinations.targets import TOTALS, Target, only
from tests.destinations.test_lake_conversion import LAKES, install

FORMATS = sorted(folder.name for folder in LAKES.glob("catalog-*"))
# The source before each of the two stored runs.
HISTORY = (
    """
    CREATE TABLE orders (id INTEGER PRIMARY KEY, total INTEGER, at DATETIME, opens TIME);
    INSERT INTO orders VALUES (1, 10, '2024-01-01', NULL), (2, -1, '2024-01-01', NULL),
        (3, 30, '2024-01-01', '09:30:00'), (4, 40, '2024-01-01', NULL);
    """,
    "DELETE FROM orders WHERE id = 1; UPDATE orders SET total = 31, at = '2024-02-01' WHERE id = 3;",
)


def orders(script):
    with closing(sqlite3.connect("source.db")) as db:
        db.executescript(script)
    table = dlt.sql_table("sqlite:///source.db", "orders", incremental=dlt.incremental("at"))
    table.expect_column_values_to_be_between("total", 0, on_fail="quarantine")
    return table


@only("disk")
@pytest.mark.parametrize("name", FORMATS)
def test_a_stored_lake_continues(target, name):
    install(target, name)
    assert target.rows(TOTALS) == [(3, 31), (4, 40)]
    assert target.rows("SELECT typeof(opens), opens::TEXT FROM orders WHERE id = 3") == [("TIME", "09:30:00")]
    assert target.pipeline().state["tables"]["orders"]["mark"]

    change = "DELETE FROM orders WHERE id = 4; INSERT INTO orders VALUES (5, 50, '2024-03-01', NULL), "
    info = target.run(orders("".join(HISTORY) + change + "(6, -6, '2024-03-01', NULL)")).tables["orders"]
    assert (info.rows_loaded, info.rows_deleted) == (1, 1)
    assert target.rows(TOTALS) == outside(target, "orders") == [(3, 31), (5, 50)]
    assert outside(target, "orders__quarantine") == [(2, -1), (6, -6)]
    assert outside(target, "orders__deleted") == [(1, 10), (4, 40)]
    assert len(outside(target, "_sql_source_loads", "load_id")) == 3


def test_the_format_that_is_written_has_a_stored_lake(project):
    dlt.pipeline("shop", dlt.destinations.filesystem("lake"), "data").run([{"n": 1}], table_name="t")
    written = json.loads((project / "lake" / "data" / catalog.NAME).read_text())
    assert f"catalog-{written['format_version']}" in FORMATS


if __name__ == "__main__":
    frozen = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as project, pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        for script in HISTORY:
            lake = dlt.destinations.filesystem("lake")
            Target("disk", "shop_data").pipeline(destination=lake).run(orders(script))
        shutil.copytree("lake/shop_data", frozen, ignore=shutil.ignore_patterns(".lock"))
        for entry in frozen.rglob("*.json"):  # a log's first entry notes where the table was made
            entry.write_text(entry.read_text().replace(project, ""))
