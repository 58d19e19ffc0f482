"""The scripts in pipelines/, run as a user runs them, in a copy of the project."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import duckdb
import pytest

from sql_source.demo import shop
from tests.databases import Database

ROOT = Path(__file__).parent.parent
MAIN = "sql_database_pipeline.py"
CREDENTIALS = "SOURCES__SQL_DATABASE__CREDENTIALS"


@pytest.fixture(autouse=True)
def checkout(project):
    shutil.copytree(ROOT / "pipelines", project / "pipelines")
    shutil.copy(ROOT / ".dlt" / "config.toml", project / ".dlt")


def run(script: str, folder: str = ".", exit_code: int = 0) -> str:
    command = [sys.executable, Path("pipelines", script).resolve()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == exit_code, done.stderr
    return done.stderr if exit_code else done.stdout


def loaded(pipeline: str, query: str) -> list[tuple]:
    with duckdb.connect(f"{pipeline}.duckdb", read_only=True) as db:
        return db.execute(query).fetchall()


def change_the_shop(*statements: str) -> None:
    Database("sqlite", shop("uncommitted/shop.db")).run(*statements)


@pytest.mark.parametrize("folder", [".", "pipelines"])
def test_with_no_configuration_it_loads_the_shop_and_says_where(project, folder):
    output = run(MAIN, folder)
    assert str(project / "demo_shop.duckdb") in output
    assert "3 of 200 rows" in output
    assert loaded("demo_shop", "SELECT count(*) FROM shop_data.orders") == [(1000,)]


def test_later_runs_load_only_what_changed():
    run(MAIN)
    assert "loaded 0 rows" in run(MAIN)
    change_the_shop(
        "UPDATE orders SET total = 12.34, updated_at = CURRENT_TIMESTAMP WHERE id = 1",
        "UPDATE orders SET total = -1, updated_at = CURRENT_TIMESTAMP WHERE id = 2",
    )
    assert "loaded 1 row " in run(MAIN)
    assert loaded("demo_shop", "SELECT total FROM shop_data.orders WHERE id = 1") == [(Decimal("12.34"),)]
    assert loaded("demo_shop", "SELECT id FROM shop_data.orders__quarantine") == [(2,)]


def test_with_credentials_it_loads_that_database_and_leaves_the_demo_alone(db, monkeypatch):
    run(MAIN)
    db.run("CREATE TABLE orders (code VARCHAR(5))", "INSERT INTO orders VALUES ('mine')")
    monkeypatch.setenv(CREDENTIALS, db.url)
    run(MAIN)
    assert loaded("sql_database", "FROM sql_data.orders") == [("mine",)]
    assert loaded("demo_shop", "SELECT count(*) FROM shop_data.orders") == [(1000,)]


def test_bad_credentials_give_an_error_and_not_the_demo(monkeypatch):
    monkeypatch.setenv(CREDENTIALS, "not a url")
    assert run(MAIN, exit_code=1).startswith("The credentials are not a database URL")
    assert list(Path().glob("*.duckdb")) == []


def test_the_example_settings_work_once_filled_in(postgres):
    postgres.run(
        "CREATE TABLE orders (id INT, card_number TEXT, updated_at DATE)",
        "INSERT INTO orders VALUES (1, '4111', '2025-01-01')",
        "CREATE TABLE customers (id INT)",
    )
    secrets = (ROOT / ".dlt" / "secrets.example.toml").read_text()
    for field in ("host", "port", "database", "username", "password"):
        value = getattr(postgres.engine.url, field)
        secrets = re.sub(rf"(?m)^{field} = .*", f"{field} = {value!r}", secrets)
    Path(".dlt/secrets.toml").write_text(secrets)
    config = Path(".dlt/config.toml")
    config.write_text(re.sub(r"(?m)^# (\[|\w+ = )", r"\1", config.read_text()))

    run(MAIN)
    assert "loaded 0 rows" in run(MAIN)
    assert loaded("warehouse", "SELECT id, updated_at::TEXT FROM sql_data.orders") == [(1, "2025-01-01")]
    assert loaded("warehouse", "SELECT count(*) FROM duckdb_columns WHERE column_name = 'card_number'") == [
        (0,)
    ]


def test_pseudonymise_stores_no_address():
    run("pseudonymise.py")
    query = "SELECT count(DISTINCT email), count_if(email LIKE '%example%') FROM shop_data.customers"
    assert loaded("pseudonymise", query) == [(200, 0)]


def test_quarantine_shows_the_rows_kept_out():
    assert re.findall(r"(?m)^\d+", run("quarantine.py")) == ["60", "120", "180"]
    assert loaded("quarantine", "SELECT count(*) FROM shop_data.customers") == [(197,)]


def test_price_history_keeps_the_old_price():
    run("price_history.py")
    change_the_shop("UPDATE products SET price = 999 WHERE id = 1")
    run("price_history.py")
    query = "SELECT price = 999, _dlt_valid_to IS NULL FROM shop_data.products WHERE id = 1 ORDER BY price"
    assert loaded("price_history", query) == [(False, False), (True, True)]
