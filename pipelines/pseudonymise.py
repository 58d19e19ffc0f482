"""Copy customers without their personal data. What a map changes or drops is stored nowhere."""

import hmac
import os
from pathlib import Path

import sql_source as dlt
from sql_source import demo, sql_table

SHOP_FILE = Path(__file__).resolve().parent.parent / "uncommitted" / "shop.db"

# Without a secret key, anyone could hash a guessed address and look it up.
KEY = os.environ.get("PSEUDONYM_KEY", "for the demo only").encode()


def pseudonymise(customer: dict) -> dict:
    customer["email"] = hmac.new(KEY, customer["email"].encode(), "sha256").hexdigest()
    return customer


if __name__ == "__main__":
    customers = sql_table(demo.shop(SHOP_FILE), table="customers", excluded_columns=["name", "phone"])
    customers.add_map(pseudonymise)
    print(dlt.pipeline("pseudonymise", dataset_name="shop_data").run(customers))
