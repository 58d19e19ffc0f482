"""The project in docs/dbt.md, built by real dbt."""

import runpy

import duckdb

import sql_source


def model(file):
    with duckdb.connect(file) as db:
        return db.execute("SELECT id, total::DOUBLE FROM revenue ORDER BY id").fetchall()


def test_the_model_gets_late_replayed_and_deleted_rows_while_the_file_is_in_use(shop, write_files_of, run):
    def checked(least):
        orders = sql_source.sql_table(table="orders", incremental=sql_source.incremental("updated_at"))
        orders.expect_column_values_to_be_between("total", least, on_fail="quarantine")
        return orders

    write_files_of("dbt.md")
    pipeline = runpy.run_path("load.py")["pipeline"]
    shop.run("INSERT INTO orders VALUES (90001, 1, 'paid', -5, '2020-01-01', '2020-01-01')")
    assert pipeline.run(checked(0)).tables["orders"].rows_quarantined == 1
    run("dbt", "build", "--target", "apart")

    pipeline.replay_quarantine(checked(-10))
    shop.run(
        "INSERT INTO orders VALUES (90002, 1, 'paid', 7, '2020-01-01', '2020-01-01')",
        "UPDATE orders SET total = 1 WHERE id = 1",
        "DELETE FROM orders WHERE id = 2",
    )
    runpy.run_path("load.py")
    with duckdb.connect("shop.duckdb"):  # as a load holds it
        run("dbt", "build", "--target", "apart")
    assert model("models.duckdb") == shop.rows("SELECT id, total FROM orders ORDER BY id")


def test_freshness_follows_the_loads_and_not_the_rows(shop, write_files_of, run):
    write_files_of("dbt.md")
    runpy.run_path("load.py")
    with duckdb.connect("shop.duckdb") as db:
        db.execute("UPDATE shop_data._sql_source_loads SET started_at = started_at - INTERVAL 3 HOUR")
        db.execute("UPDATE shop_data.orders SET _loaded_at = _loaded_at - INTERVAL 3 HOUR")
    assert "ERROR STALE" in run("dbt", "source", "freshness", succeeds=False)
    runpy.run_path("load.py")
    assert "PASS freshness of shop.orders" in run("dbt", "source", "freshness")
