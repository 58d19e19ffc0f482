import datetime as dt
import json
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import sql_source
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError
from sql_source.explore.profile import profile
from sql_source.explore.validator import Validator
from sql_source.report import archive, site


def orders(start=0, rows=2000):
    random, ids = np.random.default_rng(start), np.arange(start, start + rows)
    return pa.table(
        {
            "id": ids,
            "customer_id": random.integers(0, 100 + ids),
            "status": random.choice(["paid", "new", "sent"], rows, p=[0.8, 0.15, 0.05]),
            "total": random.lognormal(4, 0.8, rows),
            "change": random.normal(0, 5, rows),
            "meter": 1000 + ids * 0.37,
            "zip": [f"{number:05}" for number in random.integers(0, 99999, rows)],
            "coupon": pa.array([f"SAVE{n // 700}" for n in ids], mask=random.random(rows) < 0.3),
            "created_at": np.datetime64("2024-01-01", "us") + ids.astype("timedelta64[h]"),
        }
    )


def failures(suite, data):
    return [result.name for result in Validator(data).validate(suite).results if not result.success]


def kinds(found, column):
    return [each.type for each in found.suite.expectations if each.kwargs.get("column") == column]


@pytest.fixture(scope="module")
def suite():
    return json.loads(json.dumps(profile(orders()).suite.to_json_dict()))


def test_statistics():
    data = {"n": [1.0, 2.0, 2.0, 7.0, None, float("nan")], "text": ["é", "bb", "bb", None, "ccc", ""]}
    found = profile(pa.table(data))
    n, text = found.columns["n"], found.columns["text"]
    assert (n.type, n.count, n.nulls, n.distinct, n.min, n.max, n.mean) == ("DOUBLE", 4, 2, 3, 1, 7, 3)
    assert (n.quantiles["50%"], n.quantiles["75%"]) == (2, 3.25)
    assert [pair for pair in n.histogram if pair[1]] == [(1, 1), (2, 2), (6.75, 1)]
    assert (text.distinct, text.lengths, text.top_values[0]) == (4, (0, 3), ("bb", 2))
    assert found.validation.success


@pytest.mark.parametrize("later", [(0, 2000), (2000, 500), (50_000, 3000), (0, 20_000)])
def test_later_data_passes(suite, later):
    assert failures(suite, orders(*later)) == []


@pytest.mark.parametrize(
    ("column", "damage", "check"),
    [
        ("total", lambda values: [None, *values[1:]], "not_be_null"),
        ("coupon", lambda values: [None] * 1000 + values[1000:], "non_null"),
        ("status", lambda values: ["lost", *values[1:]], "in_set"),
        ("total", lambda values: [value * 2.2 for value in values], "mean"),
        ("change", lambda values: [value * 100 for value in values], "quantile"),
        ("total", lambda values: [-1.0, *values[1:]], "values_to_be_between"),
        ("id", lambda values: [values[1], *values[1:]], "unique"),
        ("zip", lambda values: [value.lstrip("0") for value in values], "lengths"),
        ("customer_id", lambda values: list(map(str, values)), "type"),
        ("created_at", lambda values: [dt.datetime(1970, 1, 1), *values[1:]], "values_to_be_between"),
    ],
)
def test_damage_fails(suite, column, damage, check):
    later = orders(5000).to_pydict()
    (failure,) = failures(suite, pa.table(later | {column: damage(later[column])}))
    assert check in failure
    assert column in failure


def test_a_dropped_column_fails_and_a_new_one_does_not(suite):
    assert "expect_table_columns_to_match_set()" in failures(suite, orders().drop_columns("meter"))
    assert failures(suite, orders().append_column("new", orders()["id"])) == []


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("firstName", ["ada", "bo"]),
        ("approved_by", ["ada", "bo"]),
        ("driver", ["Ada", "Bo"]),
        ("driver", ["山田", "田中"]),
        ("type", ["ada@example.com", "bo@example.com"]),
        ("status", ["555-010-0199", "555-010-0177"]),
        ("origin", ["10.1.2.3", "10.1.2.4"]),
        ("customer_id", [48213, 59977]),
        ("ssn", [123456789, 123456789]),
        ("salary", [91234.5, 91234.5]),
        ("birth_date", [dt.date(1991, 2, 3), dt.date(1993, 4, 5)]),
    ],
)
def test_identifying_values_stay_out_of_the_suite(column, values):
    saved = json.dumps(profile(pa.table({column: values * 200})).suite.to_json_dict(), ensure_ascii=False)
    assert not [value for value in values if str(value) in saved]


def test_a_rare_value_stays_out_too():
    found = profile(pa.table({"status": ["ok"] * 500 + ["ask ada"]}))
    assert found.suite.expectations[-1].kwargs == {"column": "status", "value_set": ["ok"], "mostly": 0.98}


def test_withheld_categories_are_still_counted():
    names = ["Ada", "Bo"] * 200
    assert failures(profile(pa.table({"driver": names})).suite, pa.table({"driver": [*names, "Cy"]}))


def test_the_first_rows_prove_no_average_and_no_uniqueness():
    lines = pa.table({"order_id": [*range(1000)] * 2, "qty": [1, 2] * 500 + [5, 6] * 500})
    assert len(failures(profile(lines[:1000]).suite, lines)) == 2
    assert failures(profile(lines, limit=1000).suite, lines) == []


def test_a_sample_is_spread_over_the_rows_and_a_limit_is_not():
    data = orders(rows=20_000)
    drawn, first = profile(data, sample=1000), profile(data, limit=1000)
    assert (drawn.rows, drawn.sampled, first.rows, first.sampled) == (1000, True, 1000, True)
    assert drawn.columns["id"].max > 19_000
    assert first.columns["id"].max == 999
    assert drawn.columns == profile(data, sample=1000).columns
    assert failures(drawn.suite, data) == failures(first.suite, data) == []
    with pytest.raises(ConfigError, match="sample must be a number of rows"):
        profile(data, sample=0.1)


def test_a_candidate_that_the_whole_table_refutes_is_dropped():
    data = pa.table({"id": [*range(10_000), 0]})
    assert "expect_column_values_to_be_unique" in kinds(profile(data[:-1], sample=500), "id")
    assert "expect_column_values_to_be_unique" not in kinds(profile(data, sample=500), "id")


def test_proposals_can_warn():
    assert {each.on_fail for each in profile(orders(), on_fail="warn").suite.expectations} == {"warn"}


def test_a_wide_table_keeps_its_order():
    data = pa.table({f"c{n}": [n] * 50 for n in range(100)})
    assert [column.min for column in profile(data).columns.values()] == list(range(100))


def test_a_file(project):
    (project / "codes.csv").write_text("code,size\n" + "007,1.5\n008,2.5\n" * 20)
    found = profile("codes.csv")
    assert (found.columns["code"].top_values[0], found.columns["size"].mean) == (("007", 20), 2)


@pytest.mark.parametrize("rows", [0, 1, 300])
def test_awkward_columns_are_profiled_and_shown(rows):
    pairs = {
        '<b>a"b': ["O'Hare", "<b>"],
        "Qty": [2**63 - 1, -(2**63)],
        "qty": [1.7e308, -1.7e308],
        "infinite": [float("inf"), 1.0],
        "tiny": [5e-324, 0.0],
        "zero": [0, 0],
        "money": [Decimal("1.10"), Decimal("99999999999999999999.99")],
        "day": [dt.date.min, dt.date.max],
        "forever": [dt.datetime(2024, 1, 1), dt.datetime.max],
        "zoned": [dt.datetime(2024, 1, 1, tzinfo=dt.timezone.utc), None],
        "clock": [dt.time(1), dt.time(2)],
        "span": [dt.timedelta(1), dt.timedelta(2)],
        "flag": [True, False],
        "blob": [b"\xff", b""],
        "list": [[1], []],
        "struct": [{"a": 1}, None],
        "uuid": [str(uuid.uuid4()), None],
        "nothing": [None, None],
    }
    data = pa.table({name: pair * 150 for name, pair in pairs.items()})[:rows]
    found = profile(data)
    assert list(found.columns) == list(pairs)
    assert failures(json.loads(json.dumps(found.to_json_dict()))["suite"], data) == []
    assert repr(found).startswith(f"Profile of data: {rows} row")
    assert "<b>" not in found._repr_html_()
    key = archive.save_profile(Config(), found).stem
    assert "&lt;b&gt;a" in (site.build(Config()).parent / "results" / f"{key}.html").read_text(
        encoding="utf-8"
    )
    if rows == 300:
        assert found.columns["forever"].max == dt.datetime.max
        assert found.columns["money"].max == pairs["money"][1]


def test_reflected_keys_are_used_and_the_suite_guards_a_load(db):
    db.run(
        "CREATE TABLE items (order_id INTEGER, line INTEGER, sku VARCHAR(9) NOT NULL, price DECIMAL(6, 2), "
        "made DATE, sold TIMESTAMP NULL, PRIMARY KEY (order_id, line))",
        "INSERT INTO items VALUES (1, 1, 'a', 1.5, '2024-01-01', '2024-01-02 03:04:05'), "
        "(1, 2, 'b', 2.5, '2024-01-01', NULL)",
    )
    found = profile(sql_source.get_context().add_sql("shop", db.url).add_table_asset("items"))
    names = [result.name for result in found.validation.results]
    assert "expect_compound_columns_to_be_unique(order_id, line)" in names
    assert "expect_column_values_to_not_be_null(sku)" in names
    assert "expect_column_values_to_not_be_null(price)" not in names  # two rows prove nothing

    db.run("INSERT INTO items VALUES (2, 1, 'c', NULL, NULL, NULL)")
    info = sql_source.pipeline("shop").run(sql_source.sql_table(db.url, "items").add_suite(found.suite))
    assert info.tables["items"].validation.success
    assert info.tables["items"].rows_loaded == 3
