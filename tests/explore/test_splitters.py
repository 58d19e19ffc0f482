"""Each splitter and sampler gives, on every database, the batches that plain Python gives."""

import datetime as dt
import hashlib
from collections import defaultdict
from decimal import Decimal

import pytest
import sqlalchemy as sa

from sql_source.core import duck
from sql_source.core.errors import ConfigError
from sql_source.explore.assets.splitters import DatePart
from sql_source.explore.context import get_context
from sql_source.explore.data import DataReader

T = dt.datetime
ROWS = [
    {"id": 1, "n": -11, "kind": "a", "at": T(2020, 12, 31, 23, 59, 59, 999999), "price": Decimal("1.50")},
    {"id": 2, "n": -10, "kind": "A", "at": T(2021, 1, 1), "price": Decimal("1.50")},
    {"id": 3, "n": -1, "kind": "a ", "at": T(2021, 1, 3, 5), "price": Decimal("2.00")},
    {"id": 4, "n": 0, "kind": "é'%", "at": T(2021, 1, 4, 5), "price": None},
    {"id": 5, "n": 9, "kind": "", "at": T(2021, 2, 1), "price": Decimal("-0.10")},
    {"id": 6, "n": 2**63 - 1, "kind": "a", "at": T(2021, 2, 1), "price": Decimal("2.00")},
    {"id": 7, "n": None, "kind": None, "at": None, "price": None},
]


def hash_on(db):
    """The hash that this server has: MySQL 9.6 and later lack MD5."""
    algorithm = hashlib.md5
    if db.kind == "mysql":
        try:
            db.rows("SELECT md5('')")
        except sa.exc.DBAPIError:
            algorithm = hashlib.sha256
    return lambda value: algorithm(str(value).encode()).hexdigest()[-32:]


def of(name, *readers):
    return lambda row: tuple(None if row[name] is None else read(row[name]) for read in readers)


def parts(*names):
    return of("at", *(lambda at, name=name: getattr(at, name) for name in names))


SPLITTERS = [
    ("whole_table", {}, lambda row: ()),
    ("column_value", {"column_name": "kind"}, lambda row: (row["kind"],)),
    ("column_value", {"column_name": "at"}, lambda row: (row["at"],)),
    ("multi_column_values", {"column_names": ["price", "n"]}, lambda row: (row["price"], row["n"])),
    ("year", {"column_name": "at"}, parts("year")),
    ("year_and_month", {"column_name": "at"}, parts("year", "month")),
    ("year_and_month_and_day", {"column_name": "at"}, parts("year", "month", "day")),
    ("date_parts", {"column_name": "at", "date_parts": [DatePart.HOUR, "Second"]}, parts("hour", "second")),
    ("date_parts", {"column_name": "at", "date_parts": ["week"]}, of("at", lambda at: at.isocalendar().week)),
    ("converted_datetime", {"column_name": "at"}, of("at", "{:%Y-%m-%d}".format)),
    ("converted_datetime", {"column_name": "at", "date_format_string": "%a"}, of("at", "{:%a}".format)),
    ("divided_integer", {"column_name": "n", "divisor": 10}, of("n", lambda n: n // 10)),
    ("mod_integer", {"column_name": "n", "mod": 10}, of("n", lambda n: n % 10)),
]
SAMPLERS = [
    ("limit", {"n": 3}, [1, 2, 3]),
    ("mod", {"column_name": "n", "mod": 10, "value": 9}, [1, 3, 5]),
    ("a_list", {"column_name": "kind", "value_list": ["a", "é'%", None]}, [1, 4, 6, 7]),
    ("a_list", {"column_name": "price", "value_list": [Decimal("1.5"), 2]}, [1, 2, 3, 6]),
    ("a_list", {"column_name": "at", "value_list": ["2021-02-01", T(2021, 1, 3, 5)]}, [3, 5, 6]),
]


def hash_splitters(digest):
    texts = {"kind": str, "n": str, "price": lambda price: int(price * 100), "at": "{:%Y%m%d%H%M%S}".format}
    for name, text in texts.items():
        last_digits = of(name, lambda value, text=text: digest(text(value))[-3:])
        yield "hashed_column", {"column_name": name, "hash_digits": 3}, last_digits


def hash_samplers(digest):
    shuffled = sorted(range(1, 8), key=lambda id_: digest(digest(id_)))
    yield "random", {"p": 0.4}, sorted(shuffled[:3])
    yield "hash", {"column_name": "kind", "hash_digits": 2, "hash_value": digest("a")[-2:]}, [1, 6]


def ids(data):
    rows = DataReader(data.rows).read(["id"])
    return duck.scalar(rows.db, f"SELECT list(id ORDER BY id) FROM {rows.name}")


def batches(asset):
    return {tuple(batch.identifiers.values()): ids(batch) for batch in asset.batches()}


def events(context, db):
    time = "DATETIME(6)" if db.kind == "mysql" else "TIMESTAMP"
    text = "TEXT COLLATE NOCASE" if db.kind == "sqlite" else "VARCHAR(9)"
    db.run(f"CREATE TABLE events (id INT PRIMARY KEY, n BIGINT, kind {text}, at {time}, price DECIMAL(5, 2))")
    db.insert("events", reversed(ROWS))
    return context.add_sql("shop", db.url).get_asset("events")


def test_splitters(context, db):
    asset = events(context, db)
    for method, arguments, identify in [*SPLITTERS, *hash_splitters(hash_on(db))]:
        expected = defaultdict(list)
        for row in ROWS:
            expected[identify(row)].append(row["id"])
        getattr(asset, f"add_splitter_{method}")(**arguments)
        assert batches(asset) == expected, (method, arguments)


def test_samplers_also_after_they_were_saved(context, db):
    asset = events(context, db)
    for method, arguments, expected in [*SAMPLERS, *hash_samplers(hash_on(db))]:
        asset.add_sampler(f"_sample_using_{method}", **arguments)
        assert batches(get_context().get_datasource("shop").get_asset("events")) == {(): expected}, method


def test_each_batch_is_sampled(context, sqlite):
    asset = events(context, sqlite).add_splitter_year("at").add_sampler("limit", n=2)
    assert batches(asset) == {(None,): [7], (2020,): [1], (2021,): [2, 3]}


def test_a_query_with_no_key_is_split_and_sampled(context, db):
    source = events(context, db).datasource
    asset = source.add_query_asset("some", "SELECT id, n FROM events WHERE kind NOT LIKE 'x%' AND id < 5;")
    assert batches(asset.add_splitter_mod_integer("id", 2)) == {(0,): [2, 4], (1,): [1, 3]}
    assert [len(found) for found in batches(asset.add_sampler("random", p=0.5)).values()] == [1, 1]


def test_sqlite_times_in_any_spelling(context, sqlite):
    sqlite.run("CREATE TABLE t (id INTEGER, at DATETIME)")
    spellings = [
        "2021-02-01 00:00:00",
        "2021-02-01T00:00Z",
        "2021-01-31T19:00:00-05:00",
        1612137600,
        "1612137600.0",
    ]
    sqlite.run(*(f"INSERT INTO t VALUES ({id_}, {at!r})" for id_, at in enumerate([*spellings, "soon"])))
    asset = context.add_sql("shop", sqlite.url).get_asset("t")
    assert batches(asset.add_splitter_year_and_month("at")) == {(None, None): [5], (2021, 2): [0, 1, 2, 3, 4]}
    assert batches(asset.add_splitter_column_value("at")) == {
        (T(2021, 2, 1),): [0, 1, 2, 3, 4],
        ("soon",): [5],
    }


def test_zoned_times_are_split_in_utc_and_infinity_is_kept(context, postgres):
    postgres.run(
        "CREATE TABLE t (id INT, at TIMESTAMPTZ)",
        "INSERT INTO t VALUES (1, '2020-12-31 23:30+00'), (2, 'infinity')",
        f"ALTER DATABASE {postgres.engine.url.database} SET timezone = 'Asia/Tokyo'",
    )
    asset = context.add_sql("shop", postgres.url).get_asset("t")
    assert batches(asset.add_splitter_year("at")) == {(None,): [2], (2020,): [1]}
    assert sorted(batches(asset.add_splitter_column_value("at")).values()) == [[1], [2]]


def test_zero_dates_join_the_nulls(context, mysql):
    mysql.run(
        "SET sql_mode = ''",
        "CREATE TABLE t (id INT, at DATE)",
        "INSERT INTO t VALUES (1, '2020-01-05'), (2, '0000-00-00'), (3, '2020-00-00'), (4, NULL)",
    )
    asset = context.add_sql("shop", mysql.url).get_asset("t").add_splitter_year_and_month("at")
    assert batches(asset) == {(None, None): [2, 3, 4], (2020, 1): [1]}


def test_sorters_and_choosing_batches(context, sqlite):
    asset = events(context, sqlite).add_splitter_year_and_month("at").add_sorters(["-year", "+month"])
    assert list(batches(asset)) == [(None, None), (2021, 1), (2021, 2), (2020, 12)]
    assert list(map(ids, asset.batches(year=2021))) == [[2, 3, 4], [5, 6]]
    assert list(map(ids, asset.batches(at={"year": 2021, "month": "2"}))) == [[5, 6]]
    assert list(map(ids, asset.batches(year=None))) == [[7]]
    with pytest.raises(ConfigError, match="Did you mean 'month'"):
        asset.add_sorters(["+months"])


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("split_on_yaer", {}, "Did you mean 'year'"),
        ("year", {}, "needs column_name"),
        ("year", {"column_name": "att"}, "Did you mean 'at'"),
        ("year", {"column_name": "price"}, "Choose a column of dates"),
        ("mod_integer", {"column_name": "kind", "mod": 2}, "Choose a column of whole numbers"),
        ("mod_integer", {"column_name": "n", "mod": 0}, "mod must be a whole number above 0"),
        ("date_parts", {"column_name": "at", "date_parts": ["era"]}, "no date part 'era'"),
    ],
)
def test_a_wrong_splitter_is_refused_and_not_saved(context, sqlite, method, arguments, message):
    asset = events(context, sqlite)
    with pytest.raises(ConfigError, match=message):
        asset.add_splitter(method, **arguments)
    assert get_context().get_datasource("shop").get_asset("events").batch_request_options == ()
