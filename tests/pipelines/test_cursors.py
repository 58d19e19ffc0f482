import datetime as dt
import json
import time
from decimal import Decimal

import pendulum
import pytest
import sqlalchemy as sa

import sql_source
from sql_source import ConfigError, SourceError
from tests.pipelines.copies import copied, ids, load, pipeline, query, table, timestamp

both = pytest.mark.parametrize("disposition", ["merge", "append"])


def timed(db, *rows):
    db.run(f"CREATE TABLE t (id INTEGER PRIMARY KEY, at {timestamp(db)} NULL, v INTEGER)")
    add(db, *rows)


def add(db, *rows):
    db.insert("t", [{"id": id_, "at": at} for id_, at in rows])


@both
def test_new_rows_on_the_marks_date_arrive_once(db, disposition):
    db.run("CREATE TABLE t (id INTEGER PRIMARY KEY, day DATE)")
    for n in range(3):
        db.insert("t", [(n, "2024-05-01")])
        assert load(table(db, "day"), write_disposition=disposition).rows_loaded == 1
    assert ids() == [0, 1, 2]


def test_equal_rows_without_a_key_are_counted(db):
    db.run(
        "CREATE TABLE t (n INTEGER, v VARCHAR(5))", "INSERT INTO t VALUES (1, 'a'), (1, 'a'), (NULL, NULL)"
    )
    assert load(table(db, "n")).disposition == "append"
    db.run("INSERT INTO t VALUES (1, 'a'), (NULL, NULL)")
    assert [load(table(db, "n")).rows_loaded for _ in range(2)] == [2, 0]
    assert copied() == [(1, "a")] * 3 + [(None, None)] * 2


def test_a_change_arrives_while_the_cursor_stays_at_the_mark(db):
    timed(db, (1, "2024-01-01 10:00:00"))
    load(table(db, "at"))
    db.run("UPDATE t SET v = 7")
    assert load(table(db, "at")).rows_loaded == 1
    assert copied("id, v") == [(1, 7)]


def test_the_state_stays_small_when_many_rows_share_the_mark(postgres):
    postgres.run(
        "CREATE TABLE t AS SELECT n AS id, DATE '2024-01-01' AS day FROM generate_series(1, 200000) n"
    )
    assert [load(table(postgres, "day")).rows_loaded for _ in range(2)] == [200_000, 0]
    assert query("SELECT length(state) < 2000 FROM _sql_source_state") == [(True,)]


@both
@pytest.mark.parametrize("cursor", ["at", "id"])
@pytest.mark.parametrize("server", ["postgres", "mysql"])
def test_a_late_commit_arrives_once(request, server, cursor, disposition):
    db = request.getfixturevalue(server)
    timed(db)
    with db.engine.begin() as slow:
        slow.execute(sa.text("INSERT INTO t VALUES (1, '2024-01-01 10:00:00', 0)"))
        add(db, (2, "2024-01-01 10:59:00"))
        load(table(db, cursor), write_disposition=disposition)
        assert ids() == [2]
    assert [load(table(db, cursor), write_disposition=disposition).rows_loaded for _ in range(2)] == [1, 0]
    assert ids() == [1, 2]


def test_an_id_far_below_the_mark_arrives_within_the_late_window(sqlite):
    timed(sqlite, (10, None))
    load(table(sqlite, "id"))
    add(sqlite, (5_000_000, None))
    load(table(sqlite, "id"))
    add(sqlite, (11, None))
    load(table(sqlite, "id"))
    assert ids() == [10, 11, 5_000_000]


@pytest.mark.parametrize("last", [5_000_000, 2**62])
@pytest.mark.parametrize(("audit_rows", "rows_read"), [(None, [3, 1, 2, 1]), (0, [3, 3, 3, 3])])
def test_an_id_that_was_under_way_during_the_first_load_arrives(db, last, audit_rows, rows_read):
    def run():
        return load(table(db, "id").apply_hints(audit_rows=audit_rows, on_delete="keep")).rows_read

    db.run("CREATE TABLE t (id BIGINT PRIMARY KEY)", f"INSERT INTO t VALUES (1), (3), ({last})")
    before = [run(), run()]
    db.run("INSERT INTO t VALUES (2)", "DELETE FROM t WHERE id = 3")
    assert [*before, run(), run()] == rows_read
    db.run(f"INSERT INTO t VALUES ({last + 900_000})")
    run()
    db.run(f"INSERT INTO t VALUES ({last - 1})")
    run()
    assert ids() == [1, 2, 3, last - 1, last, last + 900_000]


def test_an_id_that_commits_late_between_limited_reads_arrives(sqlite):
    sqlite.run("CREATE TABLE t (id INTEGER PRIMARY KEY)")
    sqlite.insert("t", [(n * 1_000_000,) for n in range(1, 100)])
    resource = table(sqlite, "id").add_limit(2, count_rows=True)
    assert [load(resource).rows_loaded for _ in range(4)] == [2, 2, 2, 2]
    sqlite.run("INSERT INTO t VALUES (7)")
    load(resource)
    assert ids() == [7, *range(1_000_000, 11_000_000, 1_000_000)]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
@pytest.mark.parametrize("type_", ["smallint", "oid"])
def test_a_narrow_kind_of_id_is_a_cursor(postgres, driver, type_):
    postgres.run(f"CREATE TABLE t (id {type_})")
    url = postgres.url.replace("postgresql", f"postgresql+{driver}")
    for id_ in (1, 2, 3):
        postgres.run(f"INSERT INTO t VALUES ({id_})")
        load(sql_source.sql_table(url, "t", incremental=sql_source.incremental("id")))
    assert ids() == [1, 2, 3]


def test_settled_rows_are_not_read_again(db):
    timed(db, (1, "2024-01-01 00:00:00"), (500_000, "2024-02-01 00:00:00"))
    for cursor in ("at", "id"):
        assert [load(table(db, cursor)).rows_read for _ in range(2)] == [2, 1]


def test_an_integer_floor_rises_once_the_late_window_has_passed(sqlite):
    timed(sqlite, (1, None))
    load(table(sqlite, "id", late_window=0))
    add(sqlite, (500_000, None))
    assert [load(table(sqlite, "id", late_window=0)).rows_read for _ in range(3)] == [2, 2, 1]


@both
def test_null_zero_and_negative_cursors(db, disposition):
    db.run("CREATE TABLE t (id INTEGER PRIMARY KEY, n INTEGER)")
    for rows in ([(1, None)], [(2, -5)], [(3, 0), (4, None)], [(5, 0)]):
        db.insert("t", rows)
        assert load(table(db, "n"), write_disposition=disposition).rows_loaded == len(rows)
    assert ids() == [1, 2, 3, 4, 5]


def test_rows_with_no_cursor_can_be_excluded_or_refused(db):
    timed(db, (1, None), (2, "2024-01-01 00:00:00"))
    with pytest.raises(SourceError, match="at is NULL"):
        load(table(db, "at", on_cursor_value_missing="raise"))
    load(table(db, "at", on_cursor_value_missing="exclude"))
    assert ids() == [2]


def test_a_far_future_row_freezes_nothing(db):
    timed(db, (1, "2024-01-01 00:00:00"), (2, "2130-01-01 00:00:00"))
    if db.kind == "postgres":
        add(db, (0, "infinity"))
    assert load(table(db, "at")).mark == dt.datetime(2024, 1, 1)
    add(db, (3, "2024-03-01 00:00:00"))
    assert load(table(db, "at")).rows_loaded == 1


@pytest.mark.parametrize(
    ("type_", "first", "future", "later"),
    [
        ("INTEGER", 1_700_000_000, 5_000_000_000, 1_710_000_000),
        ("INTEGER", 1_700_000_000_000, 5_000_000_000_000, 1_710_000_000_000),
        ("TEXT", "2024-01-01T00:00:00", "2130-01-01T00:00:00", "2024-03-01 00:00:00"),
    ],
)
def test_a_future_time_kept_as_a_number_or_text_freezes_nothing(sqlite, type_, first, future, later):
    sqlite.run(f"CREATE TABLE t (id INTEGER PRIMARY KEY, updated_at {type_})")
    sqlite.insert("t", [(1, first), (2, future)])
    load(table(sqlite, "updated_at"))
    sqlite.insert("t", [(3, later)])
    assert load(table(sqlite, "updated_at")).rows_loaded == 1


@pytest.mark.parametrize("zoned", [False, True])
def test_every_spelling_of_an_initial_value(db, zoned):
    type_ = {"mysql": "TIMESTAMP NULL"}.get(db.kind, "TIMESTAMPTZ") if zoned else timestamp(db)
    utc = {"mysql": "SET time_zone = '+00:00'", "postgres": "SET TimeZone = 'UTC'"}.get(db.kind, "SELECT 1")
    rows = "INSERT INTO t VALUES (1, '2024-01-01 23:59:59'), (2, '2024-01-02 00:00:00')"
    db.run(utc, f"CREATE TABLE t (id INTEGER PRIMARY KEY, at {type_})", rows)
    for start in (
        dt.date(2024, 1, 2),
        dt.datetime(2024, 1, 2),
        dt.datetime(2024, 1, 2, 2, tzinfo=dt.timezone(dt.timedelta(hours=2))),
        pendulum.DateTime(2024, 1, 2),
        pendulum.datetime(2024, 1, 1, 19, tz="America/New_York"),
        pendulum.date(2024, 1, 2),
        "2024-01-02",
        "2024-01-02T00:00:00Z",
        "2024-01-02 01:00:00+01:00",
    ):
        assert [row["id"] for row in table(db, "at", initial_value=start)] == [2], start


@pytest.mark.parametrize(("cursor", "start"), [("at", "01/02/2024"), ("id", "soon"), ("id", dt.date.min)])
def test_an_initial_value_of_the_wrong_kind_is_refused(sqlite, cursor, start):
    timed(sqlite)
    with pytest.raises(ConfigError, match=f"which the cursor {cursor} holds"):
        load(table(sqlite, cursor, initial_value=start))


@pytest.mark.parametrize(
    ("type_", "value", "mark"),
    [
        ("DATETIME(6)", "2024-01-01 00:00:00.000001", dt.datetime(2024, 1, 1, 0, 0, 0, 1)),
        ("BIGINT UNSIGNED", str(2**64 - 1), 2**64 - 1),
        ("DECIMAL(30, 10)", "12345678901234567890.0000000001", Decimal("12345678901234567890.0000000001")),
    ],
)
def test_marks_are_stored_exactly(mysql, type_, value, mark):
    mysql.run(f"CREATE TABLE t (c {type_})", f"INSERT INTO t VALUES ('{value}')")
    assert [load(table(mysql, "c")).rows_loaded for _ in range(2)] == [1, 0]
    assert pipeline().state["tables"]["t"]["mark"] == mark


def test_mysql_timestamps_are_the_same_instants_in_any_zone(mysql, monkeypatch):
    mysql.run("CREATE TABLE t (id INTEGER PRIMARY KEY, at TIMESTAMP NULL)")
    instants = ["2023-10-29 00:30:00", "2023-10-29 01:30:00", "2023-10-29 01:30:01"]
    try:
        for n, (zone, instant) in enumerate(
            zip(("Asia/Tokyo", "Europe/Berlin", "America/Lima"), instants, strict=True)
        ):
            monkeypatch.setenv("TZ", zone)
            time.tzset()
            mysql.run("SET time_zone = '+00:00'", f"INSERT INTO t VALUES ({n}, '{instant}')")
            assert load(table(mysql, "at", late_window=0)).rows_loaded == 1
    finally:
        monkeypatch.delenv("TZ")
        time.tzset()
    assert copied("t.at::TIMESTAMP::VARCHAR") == [(instant,) for instant in instants]


@pytest.mark.parametrize("type_", ["DATETIME", "TEXT", ""])
def test_sqlite_spellings_of_time(sqlite, type_):
    sqlite.run(f"CREATE TABLE t (id INTEGER PRIMARY KEY, at {type_})")
    ascending = [
        "2024-01-01T10:00:00",
        "2024-01-01 15:00:00.5",
        "2024-01-01T09:00:00-09:00",
        "2024-01-01 20:00Z",
    ]
    ascending += ["1704200000", "1704300000.5", "2024-02-01"] if type_ == "DATETIME" else []
    for n, at in enumerate(ascending):
        sqlite.insert("t", [(n, at)])
        assert load(table(sqlite, "at")).rows_loaded == 1, at


def test_a_text_cursor_follows_the_sources_collation(db):
    collation = {
        "postgres": 'COLLATE "und-x-icu"',
        "mysql": "COLLATE utf8mb4_general_ci",
        "sqlite": "COLLATE NOCASE",
    }
    db.run(f"CREATE TABLE t (code VARCHAR(9) {collation[db.kind]})")
    for codes in (["a"], ["B"], ["B", "c"], ["D"]):
        db.insert("t", [(code,) for code in codes])
        assert load(table(db, "code", late_window=0)).rows_loaded == len(codes)


def test_a_uuid_cursor(postgres):
    postgres.run("CREATE TABLE t (id UUID PRIMARY KEY)")
    for digit in "12":
        postgres.run(f"INSERT INTO t VALUES ('{digit * 32}')")
        assert load(table(postgres, "id")).rows_loaded == 1


@pytest.mark.parametrize("name", ["order", "v$seq", "a.b", "UpdatedAt"])
def test_a_cursors_name_is_taken_literally(db, name):
    quoted = f"`{name}`" if db.kind == "mysql" else f'"{name}"'
    db.run(f"CREATE TABLE t ({quoted} INTEGER)", "INSERT INTO t VALUES (1), (2)")
    assert load(table(db, name.lower(), initial_value=2)).rows_loaded == 1


def test_a_near_miss_lists_the_real_columns(sqlite):
    timed(sqlite)
    with pytest.raises(ConfigError, match=r"Did you mean 'at'.*id, at, v"):
        load(table(sqlite, "att"))


def test_no_stale_mark_survives_a_change_of_cursor_or_disposition(sqlite):
    timed(sqlite, (900_000, "2024-06-01 00:00:00"))
    load(table(sqlite, "id"), write_disposition="append")
    add(sqlite, (1, "2020-01-01 00:00:00"))
    assert load(table(sqlite, "at"), write_disposition="append").rows_loaded == 1
    sqlite.run("UPDATE t SET at = '2024-07-01 00:00:00' WHERE id = 1")
    load(table(sqlite, "at"), write_disposition="append")
    assert ids() == [1, 1, 900_000]
    load(table(sqlite, "at"), write_disposition="merge")
    assert copied("id, month(t.at)") == [(1, 7), (900_000, 6)]


@both
def test_a_backfill_leaves_the_mark_and_repeats_nothing(db, disposition):
    timed(db, *((n, f"2024-0{n}-01 00:00:00") for n in range(1, 6)), (9, None))
    backfill = table(db, "at", initial_value="2024-02-01", end_value="2024-04-01")
    assert [load(backfill, write_disposition=disposition).rows_loaded for _ in range(2)] == [2, 0]
    assert pipeline().state["tables"]["t"]["mark"] is None
    assert load(table(db, "at"), write_disposition=disposition).rows_loaded == 4
    assert load(backfill, write_disposition=disposition).mark == dt.datetime(2024, 5, 1)
    assert ids() == [1, 2, 3, 4, 5, 9]


def test_a_backfill_does_not_overwrite_a_newer_version(sqlite):
    sqlite.run("CREATE TABLE t (id INTEGER, n INTEGER)", "INSERT INTO t VALUES (1, 1), (1, 9), (1, NULL)")
    load(table(sqlite, "n", key="id"))
    load(table(sqlite, "n", key="id", initial_value=0, end_value=5))
    assert copied() == [(1, 9)]


def test_an_earlier_initial_value_is_read_and_a_later_one_skips_nothing(sqlite):
    timed(sqlite, (1, "2024-01-01 00:00:00"), (2, "2024-03-01 00:00:00"))
    load(table(sqlite, "at", initial_value="2024-02-01"))
    assert load(table(sqlite, "at", initial_value="2023-01-01")).rows_loaded == 1
    add(sqlite, (3, "2024-04-01 00:00:00"))
    assert load(table(sqlite, "at", initial_value="2024-12-01")).rows_loaded == 1


def test_a_replace_ignores_the_mark_and_refuses_an_end(sqlite):
    timed(sqlite, (1, "2024-01-01 00:00:00"), (2, "2024-03-01 00:00:00"), (3, "2024-05-01 00:00:00"))
    load(table(sqlite, "at"))
    load(table(sqlite, "at", initial_value="2024-02-01"), write_disposition="replace")
    assert ids() == [2, 3]
    with pytest.raises(ConfigError, match="end_value"):
        load(table(sqlite, "at", end_value="2024-02-01"), write_disposition="replace")


def test_lag_reads_further_back(db):
    timed(db, (1, "2024-01-01 00:00:00"), (2, "2024-01-03 00:00:00"))
    load(table(db, "at"))
    db.run("UPDATE t SET v = 1 WHERE id = 1")
    lagging = (table(db, "at", lag=lag).apply_hints(audit_rows=0) for lag in (86_400, 2 * 86_400))
    assert [load(resource).rows_loaded for resource in lagging] == [0, 1]


@pytest.mark.parametrize("cursor", ["id", "at"])
def test_a_falling_cursor(db, cursor):
    timed(db, (0, "2024-06-01 00:00:00"), (900_000, "2024-12-01 00:00:00"))
    load(table(db, cursor, last_value_func=min))
    add(db, (-1, "2024-01-01 00:00:00"))
    info = load(table(db, cursor, last_value_func=min))
    assert (info.rows_read, info.rows_loaded, info.mark) == (
        2,
        1,
        -1 if cursor == "id" else dt.datetime(2024, 1, 1),
    )


@pytest.mark.parametrize(("order", "expected"), [("asc", [2, 3, 1]), ("desc", [1, 3, 2])])
def test_row_order(db, order, expected):
    timed(db, (1, "2024-03-01 00:00:00"), (2, "2024-01-01 00:00:00"), (3, "2024-02-01 00:00:00"))
    assert [row["id"] for row in table(db, "at", row_order=order)] == expected


@pytest.mark.parametrize("cursor", ["id", "at"])
def test_limited_runs_get_through_the_whole_table(db, cursor):
    timed(db, *((n, f"2024-01-{20 - n // 3} 00:00:00") for n in range(10)), (10, None))
    assert load(table(db, cursor).add_limit(4, count_rows=True)).rows_loaded == 4
    for _ in range(2):
        load(table(db, cursor).add_limit(4, count_rows=True))
    assert ids() == list(range(11))


def test_a_limit_from_the_far_end_moves_no_mark(sqlite):
    timed(sqlite, (1, "2024-01-01 00:00:00"), (2, "2024-03-01 00:00:00"))
    assert load(table(sqlite, "at", row_order="desc").add_limit(1, count_rows=True)).mark is None
    assert load(table(sqlite, "at")).rows_loaded == 1


def test_hints_and_configuration_reach_the_query(sqlite, project):
    timed(sqlite, (1, "2024-01-01 00:00:00"), (2, "2024-03-01 00:00:00"))
    source = sql_source.sql_database(sqlite.url)
    source.t.apply_hints(incremental=sql_source.incremental("at"), initial_value="2024-02-01")
    assert load(source).rows_read == 1
    settings = {
        "incremental.cursor_path": "at",
        "incremental.initial_value": "2024-02-01",
        "excluded_columns": ["v"],
    }
    lines = [f"{name} = {json.dumps(value)}" for name, value in settings.items()]
    (project / ".dlt/config.toml").write_text("\n".join(["[sources.sql_database.t]", *lines]))
    assert load(sql_source.sql_database(sqlite.url), refresh="drop_data").disposition == "merge"
    assert copied() == [(2, dt.datetime(2024, 3, 1))]


def test_another_database_is_refused_until_the_user_decides(sqlite, project):
    timed(sqlite, (1, "2024-01-01 00:00:00"))
    load(table(sqlite, "at"))
    (project / "other.db").write_bytes((project / "source.db").read_bytes())
    other = sql_source.sql_table("sqlite:///other.db", "t", incremental=sql_source.incremental("at"))
    with pytest.raises(ConfigError, match=r"source\.db.*other\.db.*refresh.*source_moved"):
        load(other)
    assert [load(other, source_moved=True).rows_loaded, load(other).rows_loaded] == [0, 0]
    assert load(table(sqlite, "at"), refresh="drop_data").rows_loaded == 1
