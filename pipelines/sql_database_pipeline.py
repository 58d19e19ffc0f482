"""Copy a SQL database into DuckDB, and check the data on the way.

With no configuration, this makes a small shop in SQLite and loads that. To load your own database
instead, copy .dlt/secrets.example.toml to .dlt/secrets.toml and fill it in.
"""

import sys
from pathlib import Path

import sql_source as dlt
from sql_source import demo, sql_database

SHOP_FILE = Path(__file__).resolve().parent.parent / "uncommitted" / "shop.db"


def load_my_database() -> dlt.LoadInfo:
    """Every table, with the cursors and keys that .dlt/config.toml gives."""
    pipeline = dlt.pipeline("sql_database", destination="duckdb", dataset_name="sql_data")
    return pipeline.run(sql_database())


def load_demo_shop() -> dlt.LoadInfo:
    source = sql_database(demo.shop(SHOP_FILE))

    # With a cursor, a run loads only new and changed rows, and merges them by the table's key.
    # It also audits the table, and moves a row that has left the source to <table>__deleted.
    for table in source.resources.values():
        table.apply_hints(incremental=dlt.sources.incremental("updated_at"))

    # A failed check leaves its table as it was,
    source.products.expect_column_values_to_be_unique("sku")
    source.orders.expect_column_values_to_not_be_null("customer_id")
    source.orders.expect_column_values_to_exist_in("customer_id", "customers", "id")
    # or sets the bad rows aside in <table>__quarantine and loads the rest,
    source.orders.expect_column_values_to_be_between("total", min_value=0, on_fail="quarantine")
    source.order_items.expect_column_values_to_be_between("quantity", 1, 100, on_fail="quarantine")
    # or only tells you.
    source.customers.expect_column_values_to_match_regex("email", "@", on_fail="warn")

    pipeline = dlt.pipeline("demo_shop", destination="duckdb", dataset_name="shop_data")
    return pipeline.run(source)


if __name__ == "__main__":
    try:
        if dlt.secrets.get("sources.sql_database.credentials"):
            print(load_my_database())
        else:
            print(load_demo_shop())
            print(f"\nThe source is {SHOP_FILE}. Run this again, and only what changed there is loaded.")
    except dlt.SqlSourceError as error:
        sys.exit(str(error))
