"""A lending library's nightly load, written for dlt. It loads, changes its source, and loads again."""

import datetime as dt
import sqlite3
from contextlib import closing

import dlt
import sqlalchemy as sa
from dlt.common import pendulum
from dlt.sources.credentials import ConnectionStringCredentials
from dlt.sources.sql_database import Table, remove_nullability_adapter, sql_database, sql_table

URL = "sqlite:///library.db"
FIRST = """
    CREATE TABLE books (id INT PRIMARY KEY, title TEXT, genres TEXT, shelf INT, edition INT, is_lost BOOLEAN);
    INSERT INTO books VALUES (1, 'Tides', 'sea verse', 4, 1, 0), (2, 'Ferns', 'plants', 4, 2, 0),
        (3, 'Kilns', '', 9, 3, 0), (4, 'Moths', 'insects night', 9, 4, 1);
    CREATE TABLE visits (day DATE, branch TEXT, people INT);
    INSERT INTO visits VALUES ('2024-05-01', 'east', 10), ('2024-05-01', 'west', 7),
        ('2024-05-02', 'east', 3);
    CREATE TABLE members (id INT PRIMARY KEY, name TEXT, phone TEXT, postcode INT);
    INSERT INTO members VALUES (1, 'Ana', '555-01', 1001), (2, 'Bo', '555-02', 1002);
"""
SECOND = """
    UPDATE books SET is_lost = 1, edition = 5 WHERE id = 1;
    INSERT INTO books VALUES (5, 'Salt', 'sea', 4, 6, 0);
    DELETE FROM visits;
    INSERT INTO visits VALUES ('2024-05-02', 'west', 5), ('2024-05-02', 'west', 5), ('2024-05-03', 'east', 1);
    UPDATE members SET name = 'Bea' WHERE id = 2;
"""
LOANS = [{"id": 1, "due": dt.date(2024, 5, 1)}, {"id": 2, "due": dt.date(2024, 5, 9)}]
starts = []


@dlt.resource
def openings(at=dlt.sources.incremental("at")):  # noqa: B008
    yield [{"at": f"2024-05-0{n + 1}T09:00:00+02:00"} for n in range(len(LOANS))]


def on_shelf_four(query, table: Table):
    return query.where(table.c.shelf == 4)


def with_label(table):
    return sa.select(table.c.id, (table.c.title + "!").label("label")).subquery()


def newer_editions(query, table, incremental, engine):
    text = sa.text("SELECT id, edition FROM books WHERE edition > :start")
    return text.bindparams(start=incremental.start_value)


def by_genre(book):
    for genre in book["genres"].split():
        yield {"id": book["id"], "genre": genre}


def books(name, **options):
    return sql_table(ConnectionStringCredentials(URL), "books", **options).with_name(name)


@dlt.resource(primary_key="id")
def loans(due=dlt.sources.incremental("due", initial_value=pendulum.date(2024, 5, 2))):  # noqa: B008
    starts.append(due.start_value.isoformat())
    yield from LOANS


@dlt.resource(primary_key="card", write_disposition="merge", columns={"seen": {"dedup_sort": "desc"}})
def cards(prefix: str = dlt.config.value, count: int = 1):
    yield [{"card": f"{prefix}{n}", "seen": seen} for n in range(count) for seen in (1, 3, 2)]


@dlt.source(section="library")
def catalogue(by: str = dlt.config.value):
    ranged = dlt.sources.incremental("edition", 1, end_value=3, range_start="open", range_end="closed")
    yield books("middle", incremental=ranged, write_disposition="merge", reflection_level="minimal")
    yield books("shelf", query_adapter_callback=on_shelf_four, write_disposition="replace")
    yield books("labels", table_adapter_callback=with_label, write_disposition="replace")
    yield books("genres", write_disposition="replace").add_yield_map(by_genre).apply_hints(primary_key=())
    cursor = dlt.sources.incremental("edition", 2, range_start="open")
    yield books("editions", query_adapter_callback=newer_editions, incremental=cursor)
    yield books(
        "in_stock",
        incremental=dlt.sources.incremental("edition"),
        write_disposition={"disposition": "merge", "strategy": "delete-insert"},
        resolve_foreign_keys=True,
    ).apply_hints(columns={"is_lost": {"hard_delete": True}})
    yield sql_table(table="visits", write_disposition="merge", merge_key=by)
    yield from (loans, cards, openings)


def members():
    source = sql_database.clone(name="people", section="people")(
        backend="pyarrow",
        backend_kwargs={"tz": "UTC"},
        table_adapter_callback=remove_nullability_adapter,
        engine_adapter_callback=lambda engine: engine.execution_options(logging_token="people"),
    )
    source.resources["members"].apply_hints(
        write_disposition="merge", columns={"postcode": {"data_type": "text"}}
    )
    return source


dlt.secrets["sources.library.credentials"] = URL
dlt.config["sources.library.by"] = "day"
dlt.config["sources.library.cards.prefix"] = "c"
dlt.config["sources.library.cards.count"] = "2"
dlt.secrets["sources.people.credentials"] = URL
dlt.config["sources.people.table_names"] = ["members"]
dlt.config["sources.people.members.excluded_columns"] = ["phone"]

pipeline = dlt.pipeline("library", pipelines_dir="work", destination=dlt.destinations.duckdb("copy.duckdb"))
for change in (FIRST, SECOND):
    with closing(sqlite3.connect("library.db")) as db:
        db.executescript(change)
    info = pipeline.run([catalogue(), members()], dataset_name="lending", loader_file_format="parquet")
    info.raise_on_failed_jobs()
    LOANS.append({"id": 3, "due": dt.date(2024, 5, 9)})

counts = pipeline.last_trace.last_normalize_info.row_counts
print(starts, counts.get("loans"), counts.get("editions"), info.has_failed_jobs, dlt.pipeline().dataset_name)
