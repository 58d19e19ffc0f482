"""Bad rows that go straight to the quarantine give what moving them out of the stage gives."""

from dataclasses import replace

import pytest

from sql_source import CheckFailed, Suite
from sql_source.flow.running import diversion
from sql_source.load.quarantine import Quarantine
from tests.flow.copies import copied, load, query, table

SUITES = {
    "alone": lambda suite: suite,
    "with a warning": lambda suite: suite.expect_column_values_to_match_regex("code", "1", on_fail="warn"),
    "with mostly": lambda suite: suite.expect_rows_to_satisfy("id % 7 > 0", mostly=0.5, on_fail="quarantine"),
    "with uniqueness": lambda suite: suite.expect_column_values_to_be_unique("code", on_fail="quarantine"),
    "with an aggregate": lambda suite: suite.expect_column_min_to_be_between("v", 0),
    "with Python": lambda suite: suite.expect_column_values_to_match_regex("code", "(?<=1)2", on_fail="warn"),
    "with order": lambda suite: suite.expect_column_values_to_be_increasing("v", on_fail="warn"),
    "with a broken check": lambda suite: suite.expect_column_values_to_be_null("nope", on_fail="warn"),
}


def positive():
    return Suite().expect_column_values_to_be_between("v", 0, on_fail="quarantine")


@pytest.fixture
def diverted(monkeypatch):
    """The number of rows that each load sent straight to the quarantine."""
    counts, start_with, add = [], Quarantine.start_with, diversion.Diversion.add

    def add_in_parts(self, chunk):
        for part in (chunk.data[:5], chunk.data[5:50], chunk.data[50:]):
            add(self, replace(chunk, data=part))

    monkeypatch.setattr(diversion, "_LEAST_ROWS", 10)
    monkeypatch.setattr(diversion.Diversion, "add", add_in_parts)
    monkeypatch.setattr(
        Quarantine, "start_with", lambda self, aside: (counts.append(aside.rows), start_with(self, aside))
    )
    return counts


@pytest.fixture
def source(sqlite):
    sqlite.run("CREATE TABLE t (id INTEGER PRIMARY KEY, v INTEGER, code TEXT)")
    sqlite.insert("t", [(n, n % 5 - 2, f"c{n % 90}") for n in range(1, 101)])
    return sqlite


@pytest.mark.parametrize("name", SUITES)
def test_the_outcome_is_the_same(source, diverted, name, monkeypatch):
    def outcome():
        info = load(table(source).add_suite(SUITES[name](positive())))
        results = [result.to_json_dict() for result in info.validation.results]
        kept = copied("* EXCLUDE _load_id", "t__quarantine")
        assert copied("DISTINCT _load_id", "t__quarantine") == query(
            "SELECT max(load_id) FROM _sql_source_loads"
        )
        return (
            info.rows_loaded,
            info.rows_quarantined,
            results,
            copied(),
            kept,
            query("DESCRIBE t__quarantine"),
        )

    straight = outcome()
    monkeypatch.setattr(diversion, "_LEAST_ROWS", 1000)
    assert outcome() == straight
    assert (diverted[0] > 0, diverted[1]) == (name.split()[-1] not in ("Python", "order", "check"), 0)


def test_a_later_run_continues_from_it(source, diverted):
    runs = [load(table(source, "id").add_suite(positive())) for _ in range(2)]
    assert ([run.rows_quarantined for run in runs], diverted) == ([40, 0], [38])


def test_rows_with_unfit_values_take_the_usual_way(source, diverted):
    source.run("UPDATE t SET v = 'odd' WHERE id = 50")
    info = load(table(source).add_suite(positive()))
    assert (info.rows_quarantined, info.unfit_values, diverted) == (39, 1, [0])


def test_a_replace_that_would_keep_no_row_fails(source, diverted):
    source.run("UPDATE t SET v = -1")
    with pytest.raises(CheckFailed, match="No row would be left"):
        load(table(source).add_suite(positive()))
    assert diverted == [95]
    assert query("SELECT table_name FROM duckdb_tables() WHERE table_name SIMILAR TO 't.*|.*stage.*'") == []
