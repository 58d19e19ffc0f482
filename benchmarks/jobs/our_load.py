"""A load by sql-source, with its default settings."""

from lineitem_checks import add_checks
from load import DATASET, DUCKDB_FILE, LAKE_FOLDER, Load, asked, hash_comment

import sql_source as dlt


def run(load: Load) -> None:
    source = dlt.sql_database(
        load.source, changes=load.changes, audit_rows=load.audit_rows, max_connections=load.max_connections
    )
    for table in source.resources.values():
        if load.cursor:
            table.apply_hints(incremental=dlt.sources.incremental(load.cursor))
        if load.row_map:
            table.add_map(hash_comment)
        if load.checks:
            add_checks(table)
        if load.quarantine:
            table.expect_column_values_to_be_between("l_quantity", max_value=25, on_fail="quarantine")

    place = {"duckdb": DUCKDB_FILE, "filesystem": LAKE_FOLDER, "postgres": load.destination_url}
    destination = getattr(dlt.destinations, load.destination)(place[load.destination])
    pipeline = dlt.pipeline("benchmark", destination=destination, dataset_name=DATASET)
    if load.workers:
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context

        with ProcessPoolExecutor(load.workers, get_context("spawn")) as executor:
            info = pipeline.run(source, write_disposition=load.disposition, executor=executor)
    else:
        info = pipeline.run(source, write_disposition=load.disposition)
    if load.checks:
        assert len(info.tables["lineitem"].validation.results) >= 20


if __name__ == "__main__":
    run(asked())
