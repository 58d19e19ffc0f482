"""A load by dlt, with its fastest settings."""

import os
import sys
from importlib import import_module
from pathlib import Path

import dlt
import sqlalchemy as sa
from dlt.sources.sql_database import sql_database
from load import DATASET, DUCKDB_FILE, LAKE_FOLDER, Load, asked, hash_comment


def run(load: Load) -> None:
    os.environ["DATA_WRITER__DISABLE_COMPRESSION"] = "true"  # gzip takes most of the time of a CSV load
    if load.streams:
        os.environ["DATA_WRITER__FILE_MAX_ITEMS"] = "200000"  # several files load at once
    # connectorx gives Arrow tables, so a row-wise map needs the default back end.
    backend = "sqlalchemy" if load.row_map else "connectorx"
    # The name of the driver, since SQLAlchemy's default is one that dlt does not install.
    url = load.source.replace("postgresql:", "postgresql+psycopg2:")
    options = {"return_type": "arrow_stream"} if load.streams else None
    if load.shares_engine:  # connectorx would connect anew for each table
        # Each table that has begun holds a connection, and the default pool runs out.
        url, backend = sa.create_engine(url, pool_size=10, max_overflow=-1), "pyarrow"
        os.environ["EXTRACT__NEXT_ITEM_MODE"] = "fifo"
    source = sql_database(
        url, backend=backend, backend_kwargs=options, chunk_size=100_000, table_adapter_callback=exact_floats
    )
    for table in source.resources.values():
        if load.cursor:
            table.apply_hints(incremental=dlt.sources.incremental(load.cursor))
        if load.row_map:
            table.add_map(hash_comment)
        if load.checks:
            table.add_map(checked_by(import_module(f"{load.checker}_checks")))
        if load.quarantine:
            table.add_yield_map(split_off_bad_rows)
    if len(source.resources) > 1:
        source.parallelize()
        sys.setrecursionlimit(10_000)  # with 1,000 tables, dlt's extract step passes the usual limit

    place = {
        "duckdb": str(Path(DUCKDB_FILE).resolve()),
        "filesystem": str(Path(LAKE_FOLDER).resolve()),
        "postgres": load.destination_url,
    }
    destination = getattr(dlt.destinations, load.destination)(place[load.destination])
    pipeline = dlt.pipeline("benchmark", destination=destination, dataset_name=DATASET)
    formats = {"loader_file_format": load.file_format}
    if load.destination == "filesystem":
        formats["table_format"] = "delta"
    pipeline.run(source, write_disposition=load.disposition, **formats)


def exact_floats(table):
    """MySQL's DOUBLE is otherwise read as a decimal, and loses digits."""
    for column in table.columns:
        if isinstance(column.type, sa.Float):
            column.type.asdecimal = False


def checked_by(checker):
    """connectorx gives the whole table at once, so uniqueness and aggregates mean what ours do."""

    def check(table):
        checker.validate(checker.to_frame(table))
        return table

    return check


def split_off_bad_rows(table):
    import pyarrow.compute as pc

    is_bad = pc.greater(table["l_quantity"].cast("float64"), 25)
    yield table.filter(pc.invert(is_bad))
    yield dlt.mark.with_table_name(table.filter(is_bad), "lineitem__quarantine")


if __name__ == "__main__":
    run(asked())
