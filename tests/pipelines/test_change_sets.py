"""A source of the kind that a server's log is: it spans tables, has deletes, and hears of each commit."""

import pyarrow as pa
import pytest

from sql_source import CheckFailed, Resource
from sql_source.core.change_set import ChangeSet, Mode, Origin, Plan, Position
from sql_source.core.chunk import Chunk, Role
from sql_source.core.schema import Column, TableSchema
from sql_source.sources.source import TableSource
from tests.pipelines.copies import copied, ids, pipeline

COLUMNS = (Column("id", "BIGINT"), Column("v", "BIGINT"))


class Log:
    """Events of (table, id, value). With no value, the row is deleted."""

    def __init__(self, *events):
        self.events, self.acknowledged, self.disposition = list(events), {}, "merge"

    def tables(self):
        return [Resource(name, LoggedTable(self, name)) for name in ("t", "u")]


class LoggedTable(TableSource):
    def __init__(self, log, name):
        self.log, self.origin = log, Origin("log", "", name)

    def changes(self, options):
        log, name = self.log, self.origin.table
        start, end = options.position.data.get("offset", 0), len(log.events)
        events = [event[1:] for event in log.events[start:end] if event[0] == name]
        gone = {id_ for id_, value in dict(events).items() if value is None}

        def chunks():
            rows = [(id_, value) for id_, value in events if value is not None and id_ not in gone]
            arrays = [pa.array([row[place] for row in rows], pa.int64()) for place in (0, 1)]
            yield Chunk(pa.table(arrays, ["id", "v"]), COLUMNS, len(rows))
            keys = pa.table({"id": pa.array(gone, pa.int64())})
            yield Chunk(keys, COLUMNS[:1], len(gone), role=Role.DELETE)

        return ChangeSet(
            TableSchema(name, COLUMNS),
            Plan(
                log.disposition,
                Mode.INCREMENT,
                ("id",),
                validity=("since", "until") * (log.disposition == "scd2"),
            ),
            chunks(),
            lambda marks: Position({"offset": end}, "offset", end),
            lambda: log.acknowledged.update({name: end}),
        )


@pytest.fixture
def log():
    log = Log(("t", 1, 1), ("u", 1, 1), ("t", 2, 2))
    pipeline().run(log.tables())
    return log


def test_the_last_version_of_a_key_wins_and_deletes_are_applied(log):
    log.events += [("t", 1, 5), ("t", 1, 6), ("t", 2, None), ("t", 9, None)]
    info = pipeline().run(log.tables()).tables["t"]
    assert (copied(), ids("u"), info.rows_deleted, info.warnings) == ([(1, 6)], [1], 1, [])


def test_a_table_that_deletes_have_emptied_keeps_its_position(log):
    log.events += [("t", 1, None), ("t", 2, None)]
    pipeline().run(log.tables())
    log.events[:3] = [("t", 7, 7)] * 3  # behind the position, so never read again
    for _ in range(2):
        assert pipeline().run(log.tables()).tables["t"].mark == 5
    assert ids() == []


def test_only_a_committed_position_is_acknowledged(log):
    log.events += [("t", 3, -1), ("u", 2, 2)]
    pipeline().run(log.tables(), dry_run=True)
    assert log.acknowledged == {"t": 3, "u": 3}
    t, u = log.tables()
    with pytest.raises(CheckFailed):
        pipeline().run([t.expect_column_values_to_be_between("v", 0), u])
    assert log.acknowledged == {"t": 3, "u": 5}


def test_a_package_holds_deletes(log):
    log.events.append(("t", 1, None))
    pipeline().extract(log.tables())
    assert log.acknowledged == {"t": 3, "u": 3}
    pipeline().load()
    assert ids() == [2]


def test_a_delete_closes_an_scd2_row_and_clears_its_quarantine():
    def run():
        pipeline().run(log.tables()[0].expect_column_values_to_be_between("v", 0, on_fail="quarantine"))

    log = Log(("t", 1, 1), ("t", 2, 2), ("t", 3, -1))
    log.disposition = "scd2"
    run()
    log.events += [("t", 1, None), ("t", 3, None)]
    run()
    assert (copied("id, until IS NULL"), ids("t__quarantine")) == ([(1, False), (2, True)], [])
