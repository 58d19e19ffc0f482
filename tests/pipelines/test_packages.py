import shutil

import pytest

from sql_source import CheckFailed, ConfigError
from tests.pipelines.copies import copied, ids, load, pipeline, query, table


@pytest.fixture
def source(sqlite):
    sqlite.run(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, n INTEGER)", "INSERT INTO t VALUES (1, 1), (2, 900000)"
    )
    return sqlite


def test_extract_loads_nothing_until_load(source, project):
    resource = table(source, "n").expect_column_values_to_be_between("n", 2, on_fail="quarantine")
    assert "nothing is loaded yet" in str(pipeline().extract(resource))
    assert not (project / "copy.duckdb").exists()
    (project / "source.db").unlink()
    pipeline().normalize()
    info = pipeline().load().tables["t"]
    assert (info.rows_loaded, info.rows_quarantined, info.mark) == (1, 1, 900_000)
    assert pipeline().load().tables == {}


def test_the_next_run_commits_a_package(source):
    pipeline().extract(table(source).with_name("u"))
    load(table(source))
    assert ids("u") == [1, 2]


def test_a_package_holds_every_type_exactly(postgres):
    postgres.run(
        "CREATE TABLE t AS SELECT INTERVAL '1 mon 1 us' i, 'infinity'::date d, gen_random_uuid() u, "
        "'{{1},{NULL}}'::int[] a, TIME '24:00' x"
    )
    pipeline().extract(table(postgres))
    load(table(postgres).with_name("direct"))
    assert query("DESCRIBE t") == query("DESCRIBE direct")
    assert copied("COLUMNS(*)::VARCHAR") == copied("COLUMNS(*)::VARCHAR", "direct")


def test_rows_that_fail_a_check_leave_no_package(source, project):
    with pytest.raises(CheckFailed):
        pipeline().extract(table(source).expect_column_values_to_be_null("n"))
    assert not list(project.rglob("*.parquet"))


def test_overlapping_packages_repeat_nothing(source):
    for options in ({"end_value": 5}, {}, {}):
        pipeline().extract(table(source, "n", **options), write_disposition="append")
    pipeline().load()
    assert ids() == [1, 2]


@pytest.mark.parametrize("disposition", ["append", "merge"])
def test_a_package_is_not_committed_twice_or_over_newer_rows(source, project, disposition):
    pipeline().extract(table(source), write_disposition=disposition)
    shutil.copytree(".dlt/pipelines", "kept")
    pipeline().load()
    source.run("UPDATE t SET n = 7")
    load(table(source), write_disposition=disposition)
    before = copied()
    pipeline(pipelines_dir="kept").load()
    assert copied() == before


def test_an_increment_is_discarded_if_its_table_is_gone(source):
    load(table(source, "n"))
    pipeline().extract(table(source, "n"))
    query("DROP TABLE t")
    load(table(source, "n"))
    assert ids() == [1, 2]


def test_hooks_are_never_skipped(source):
    resource = table(source).add_check(
        lambda chunk, state: [n == 1 for n in chunk["id"].to_pylist()], on_fail="quarantine"
    )
    pipeline().extract(resource)
    with pytest.raises(ConfigError, match="add_check"):
        pipeline().load()
    pipeline().load(resource)
    assert ids() == [1]
