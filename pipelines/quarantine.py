"""Keep bad rows out of a table without stopping the load, then look at them."""

from pathlib import Path

import sql_source as dlt
from sql_source import demo, sql_table

SHOP_FILE = Path(__file__).resolve().parent.parent / "uncommitted" / "shop.db"

if __name__ == "__main__":
    customers = sql_table(demo.shop(SHOP_FILE), table="customers")
    # If more than 5% are bad, something is wrong at the source, and the load fails instead.
    customers.expect_column_values_to_match_regex("email", "@", mostly=0.95, on_fail="quarantine")

    pipeline = dlt.pipeline("quarantine", dataset_name="shop_data")
    print(pipeline.run(customers))

    with pipeline.sql_client() as client:
        for row in client.execute_sql("SELECT id, email, _failed FROM customers__quarantine ORDER BY id"):
            print(*row)
