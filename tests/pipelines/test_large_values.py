"""DuckDB holds 2,048 rows at a time, so large values need more memory than a load begins with."""

import pytest

import sql_source
from sql_source.cli import main
from tests.pipelines.copies import pipeline, query

ROWS = 100


@pytest.fixture
def source(sqlite, monkeypatch):
    """A first load has brought the large values. The next reads one small row of each table."""
    monkeypatch.setenv("LOAD__MEMORY_MB", "32")
    for name in ("a", *(f"t{n}" for n in range(70))):
        sqlite.run(f"CREATE TABLE {name} (id integer PRIMARY KEY, at date, v text)")
    sqlite.insert("a", [(n, "2020-01-01", f"{n:05}" * 200_000) for n in range(ROWS)])
    sqlite.insert("a", [(ROWS, "2021-01-01", "")])
    source = sql_source.sql_database(sqlite.url)
    source.a.apply_hints(incremental=sql_source.sources.incremental("at"))
    pipeline().run(source)
    sqlite.insert("a", [(ROWS + 1, "2022-01-01", "")])
    return source


def test_a_small_increment_is_committed_and_published(source):
    pipeline(destination=sql_source.destinations.duckdb("copy.duckdb", publish="readers.duckdb")).run(source)
    for file in ("copy.duckdb", "readers.duckdb"):
        assert query("SELECT count(*), sum(length(v)) FROM data.a", file) == [(ROWS + 2, ROWS * 10**6)]


def test_they_can_be_read(source, capsys):
    assert pipeline().dataset()("SELECT max(length(reverse(v))) FROM a").fetchall() == [(10**6,)]
    assert main(["pipeline", "copy", "show", "a"]) == 0
    assert "00001" in capsys.readouterr().out
