import hashlib
import traceback
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from sql_source import CheckFailed, ConfigError, incremental, sql_table
from tests.pipelines.copies import copied, ids, load, pipeline, query, table

SECRET = "ada@example.org"


@pytest.fixture
def people(sqlite):
    sqlite.run("CREATE TABLE t (id INTEGER PRIMARY KEY, email TEXT, born DATE, n INTEGER)")
    sqlite.insert("t", [(1, SECRET, f"ask {SECRET}", 1), (2, "bob@example.org", "2000-01-01", 1)])
    return sqlite


def masked(*names):
    return lambda row: row | {name: hashlib.md5(str(row[name]).encode()).hexdigest() for name in names}


def without(name):
    return lambda row: {key: value for key, value in row.items() if key != name}


@pytest.mark.parametrize("disposition", ["merge", "append"])
@pytest.mark.parametrize("change", [masked("id"), masked("n"), without("n"), masked("id", "email")])
def test_rows_arrive_once_whatever_a_map_hides(people, change, disposition):
    def run():
        return load(table(people, "n").add_map(change), write_disposition=disposition).rows_loaded

    assert [run(), run()] == [2, 0]
    people.insert("t", [(3, "c", None, 1)])
    assert [run(), run()] == [1, 0]


def test_a_masked_value_is_written_nowhere(people, project):
    resource = table(people, "n").add_map(masked("email", "id"))
    resource.expect_column_values_to_match_regex("email", "@", on_fail="warn")
    run = pipeline()

    def written():
        return b"".join(f.read_bytes() for f in project.rglob("*") if f.is_file() and f.name != "source.db")

    run.extract(resource)
    assert SECRET.encode() not in written()
    assert SECRET not in str(run.load().asdict())
    assert SECRET.encode() not in written()
    assert query("SELECT length(row_key ->> 'id'), column_name, value FROM _sql_source_unfit") == [
        (32, "born", None)
    ]


def test_a_maps_error_names_the_place_and_not_the_value(people):
    with pytest.raises(ConfigError, match=r"raised ValueError at .*test_maps\.py, line") as failure:
        load(table(people).add_map(lambda row: int(row["email"])))
    assert SECRET not in "".join(traceback.format_exception(failure.value))
    with pytest.raises(ConfigError, match="KeyError: emial"):
        load(table(people).add_map(lambda row: row["emial"]))


def test_a_map_must_return_the_row(people):
    with pytest.raises(ConfigError, match="returned NoneType"):
        load(table(people).add_map(lambda row: row.update(n=2)))


@pytest.mark.parametrize("key", [None, "email"])
def test_keys_that_a_map_makes_equal_fail_the_table(people, key):
    with pytest.raises(CheckFailed, match="distinct keys distinct"):
        load(table(people, "n", key=key).add_map(lambda row: row | {"id": 0, "email": ""}))


@pytest.mark.parametrize("change", [masked("n"), without("n")])
def test_a_keyless_table_must_keep_its_cursor(people, change):
    with pytest.raises(ConfigError, match="has no key"):
        load(table(people, "n", key=()).add_map(change))


def test_the_newest_version_wins_though_a_map_drops_the_cursor(sqlite):
    sqlite.run(
        "CREATE TABLE t (id INTEGER, n INTEGER, v TEXT)", "INSERT INTO t VALUES (1, 2, 'new'), (1, 1, 'old')"
    )
    load(table(sqlite, "n", key="id").add_map(without("n")))
    assert copied() == [(1, "new")]


def test_filtered_rows_move_the_mark_and_are_counted(people):
    info = load(table(people, "id").add_filter(lambda row: row["id"] == 1))
    assert (info.rows_loaded, info.rows_filtered, info.mark) == (1, 1, 2)


@pytest.mark.parametrize("chunk_size", [1, 2, 100])
def test_the_types_that_a_map_makes_do_not_depend_on_the_chunks(sqlite, chunk_size):
    sqlite.run(
        "CREATE TABLE t (id INTEGER, code TEXT)",
        "INSERT INTO t VALUES (0, 'x'), (1, '1'), (2, '2'), (3, '3')",
    )

    def change(row):
        n = row["id"]
        extra = {"late": True} if n == 3 else {}
        return {
            "id": n,
            "code": n or None,
            "number": [None, 1, 2.5, 4][n],
            "money": Decimal(1) / 10**n,
            **extra,
        }

    load(sql_table(sqlite.url, "t", chunk_size=chunk_size).add_map(change))
    assert [row[1] for row in query("DESCRIBE t")] == [
        "BIGINT",
        "BIGINT",
        "DOUBLE",
        "DECIMAL(38,3)",
        "BOOLEAN",
    ]
    assert copied()[2:] == [(2, 2, 2.5, Decimal("0.01"), None), (3, 3, 4, Decimal("0.001"), True)]


def test_an_idle_run_keeps_the_mapped_columns(people):
    load(table(people, "n").add_map(without("email")))
    people.run("DELETE FROM t")
    assert load(table(people, "n").add_map(without("email"))).warnings == []
    assert [row[0] for row in query("DESCRIBE t")] == ["id", "born", "n"]


@pytest.mark.parametrize("backend", ["sqlalchemy", "pyarrow", "pandas"])
def test_what_a_map_leaves_alone_stays_exact(postgres, backend):
    postgres.run(
        "CREATE TABLE t (id INT8, j JSON, d DATE, i INTERVAL, f REAL, u UUID, a INT[], x TIME, n DEC(30, 9))",
        f"""INSERT INTO t VALUES ({2**62 + 1}, '{{"a":  0.10000000000000000001}}', 'infinity',
            '1 month 1 us', 0.1, gen_random_uuid(), '{{1,NULL}}', '24:00', 0.000000001)""",
        "INSERT INTO t (j, i, f) VALUES ('null', '1 day', 'NaN')",
    )
    load(table(postgres).with_name("plain"))
    load(sql_table(postgres.url, "t", backend=backend).add_map(lambda item: item))
    assert query("DESCRIBE t") == query("DESCRIBE plain")
    assert copied("COLUMNS(*)::VARCHAR") == copied("COLUMNS(*)::VARCHAR", "plain")


def test_json_is_given_parsed_and_can_be_changed_in_place(postgres):
    postgres.run("CREATE TABLE t (j JSONB)", """INSERT INTO t VALUES ('{"keep": 1, "drop": 2}')""")
    load(table(postgres).add_map(lambda row: row["j"].pop("drop") and row))
    assert copied() == [('{"keep": 1}',)]


def test_a_backend_decides_what_a_map_is_given(people):
    arrow = sql_table(people.url, "t", backend="pyarrow", incremental=incremental("n"))
    arrow.add_filter(lambda chunk: pc.greater(chunk["id"], 1))
    load(
        arrow.add_map(
            lambda chunk: chunk.append_column("Rows", pa.array([len(chunk)] * len(chunk), pa.int8()))
        )
    )
    assert copied("id, rows") == [(2, 1)]
    frames = sql_table(people.url, "t", backend="pandas").add_map(
        lambda frame: frame.assign(id=frame["id"] * 10)
    )
    load(frames.add_filter(lambda frame: frame["id"] < 20).with_name("u"))
    assert ids("u") == [10]


def test_iteration_gives_rows_or_chunks(people):
    assert [row["id"] for row in table(people).add_map(without("born"))] == [1, 2]
    assert [len(chunk) for chunk in sql_table(people.url, "t", chunk_size=1, backend="pyarrow")] == [1, 1]
    assert len(list(sql_table(people.url, "t", chunk_size=1).add_limit(1))) == 1
