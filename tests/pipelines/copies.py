"""Load a source, and look at the copy with plain DuckDB."""

import duckdb

import sql_source


def pipeline(**options):
    return sql_source.pipeline(
        **{"pipeline_name": "copy", "dataset_name": "data", "progress": None, **options}
    )


def table(db, cursor=None, name="t", key=None, **options):
    """A resource. The options are its cursor's."""
    incremental = sql_source.incremental(cursor, **options) if cursor else None
    return sql_source.sql_table(db.url, name, incremental=incremental, primary_key=key)


def load(resource, **options):
    """Run one resource, and return its table's info."""
    (info,) = pipeline().run(resource, **options).tables.values()
    assert info.rows_read == info.rows_loaded + info.rows_quarantined + info.rows_filtered + info.rows_held
    return info


def query(sql, file="copy.duckdb"):
    with duckdb.connect(file) as db:
        return db.execute(f"SET TimeZone = 'UTC'; USE data; {sql}").fetchall()


def copied(columns="*", name="t"):
    return query(f"SELECT {columns} FROM {name} ORDER BY ALL")


def ids(name="t"):
    return [row[0] for row in copied("id", name)]


def timestamp(db):
    """The type for a naive time in microseconds."""
    return "DATETIME(6)" if db.kind == "mysql" else "TIMESTAMP"
