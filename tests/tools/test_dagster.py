"""The definitions in docs/dagster.md, run by real Dagster."""

import json

# Each argument is a statement to run in the source, and then the assets to materialize.
DRIVER = """
import json, sqlite3, sys
import dagster as dg
from definitions import defs

results = []
for statement, selection in json.loads(sys.argv[1]):
    with sqlite3.connect("shop.db") as db:
        db.execute(statement)
    done = dg.materialize([*defs.assets, *defs.asset_checks], selection=selection, raise_on_error=False)
    events = [event.materialization for event in done.get_asset_materialization_events()]
    rows = {each.asset_key.path[-1]: each.metadata["rows_loaded"].value for each in events}
    checks = {each.asset_key.path[-1]: each.passed for each in done.get_asset_check_evaluations()}
    results.append([done.success, rows, checks])
print(json.dumps(results))
"""


def test_tables_are_assets_and_their_health_is_a_check(shop, write_files_of, run):
    write_files_of("dagster.md")
    shop.run("UPDATE customers SET email = id || '@example.com'")
    ((customers, orders),) = shop.rows("SELECT count(*), (SELECT count(*) FROM orders) FROM customers")
    steps = [
        ("UPDATE customers SET email = 'none' WHERE id = 1", None),
        ("UPDATE orders SET total = 1 WHERE id = 1", ["shop/orders"]),
        ("INSERT INTO orders VALUES (90001, 1, 'paid', -5, datetime(), datetime())", None),
    ]
    first, alone, failed = json.loads(run("python", "-c", DRIVER, json.dumps(steps)).splitlines()[-1])
    assert first == [
        True,
        {"customers": customers - 1, "orders": orders},
        {"customers": False, "orders": True},
    ]
    assert alone == [True, {"orders": 1}, {"orders": True}]
    assert failed[:2] == [False, {"customers": customers - 1}]
