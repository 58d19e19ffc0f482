"""Keep every version of each product, with the time during which it was valid."""

from pathlib import Path

import sql_source as dlt
from sql_source import demo, sql_table

SHOP_FILE = Path(__file__).resolve().parent.parent / "uncommitted" / "shop.db"

if __name__ == "__main__":
    products = sql_table(demo.shop(SHOP_FILE), table="products")
    pipeline = dlt.pipeline("price_history", dataset_name="shop_data")
    print(pipeline.run(products, write_disposition={"disposition": "merge", "strategy": "scd2"}))
