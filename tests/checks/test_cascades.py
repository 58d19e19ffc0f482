"""Quarantine follows a chain of rows at once, and rejects the same rows as round after round would."""

import random
import time
from collections import Counter

import pytest

import sql_source as dlt
from sql_source import Suite
from tests.checks.helpers import Orders


@pytest.mark.parametrize("destination", ["duckdb", "filesystem"])
def test_a_rank_shifted_by_one(postgres, destination, monkeypatch, project):
    monkeypatch.setenv("DESTINATION__FILESYSTEM__BUCKET_URL", str(project / "out"))
    postgres.run("CREATE TABLE t AS SELECT id, id AS rank, 1 AS version FROM generate_series(1, 5001) id")
    table = dlt.sql_table(postgres.url, "t", primary_key="id", incremental=dlt.incremental("version"))
    table.expect_column_values_to_be_unique("rank", on_fail="quarantine")
    pipeline = dlt.pipeline("ranks", destination)
    pipeline.run(table)
    postgres.run(
        "UPDATE t SET rank = rank + 1, version = 2 WHERE id <= 5000", "INSERT INTO t VALUES (0, 0, 2)"
    )
    start = time.process_time()
    info = pipeline.run(table).tables["t"]
    assert time.process_time() - start < 10
    assert (info.rows_loaded, info.rows_quarantined) == (1, 5000)
    assert info.validation.results[0].result["unexpected_count"] == 5001
    assert pipeline.dataset()("SELECT count(*) FROM t WHERE rank = id").fetchall() == [(5002,)]


def test_a_long_line_of_orphans():
    suite = Suite().expect_column_values_to_exist_in("parent", "orders", "id", on_fail="quarantine")
    table, start = Orders(suite, ("id",), id="INTEGER", parent="INTEGER"), time.process_time()
    table.run((-2, None), (-1, -2), *((n + 1, n) for n in range(5000)))
    assert time.process_time() - start < 10
    assert table.rows() == [(-2, None), (-1, -2)]


def repeated(row, rows):
    return row != (None, None) and Counter(rows.values())[row] > 1


def orphaned(row, rows):
    return row[0] is not None and row[0] not in {key for _, key in rows.values()}


@pytest.mark.parametrize("is_bad", [repeated, orphaned])
def test_random_loads_agree_with_round_after_round(is_bad):
    suite, rng = Suite(), random.Random(1)
    if is_bad is repeated:
        suite.expect_compound_columns_to_be_unique(["a", "b"], on_fail="quarantine")
    else:
        suite.expect_column_values_to_exist_in("a", "orders", "b", on_fail="quarantine")
    values = [None, *range(4 if is_bad is repeated else 14)]
    table, existing = Orders(suite, ("id",), id="INTEGER", a="INTEGER", b="INTEGER"), {}
    for _ in range(15):
        new = {key: (rng.choice(values), rng.choice(values)) for key in rng.sample(range(14), 9)}
        table.run(*((key, *row) for key, row in new.items()))
        while bad := [key for key, row in new.items() if is_bad(row, existing | new)]:
            new = {key: row for key, row in new.items() if key not in bad}
        existing |= new
        assert table.rows() == [(key, *existing[key]) for key in sorted(existing)]
