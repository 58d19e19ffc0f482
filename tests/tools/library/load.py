"""Copy the library's tables. Each is loaded in another way."""

import dlt
from dlt.sources.sql_database import sql_database

source = sql_database(table_names=["books", "loans", "members"])
source.loans.apply_hints(incremental=dlt.sources.incremental("updated_at"))
source.books.apply_hints(incremental=dlt.sources.incremental("updated_at"), write_disposition="merge")
source.members.apply_hints(write_disposition={"disposition": "merge", "strategy": "scd2"})

pipeline = dlt.pipeline(pipeline_name="library", destination="duckdb", dataset_name="raw")
info = pipeline.run(source)
info.raise_on_failed_jobs()
with pipeline.sql_client() as client:
    query = "SELECT id FROM loans WHERE _dlt_load_id = ? ORDER BY id"
    print("New loans:", client.execute_sql(query, info.loads_ids[0]))
