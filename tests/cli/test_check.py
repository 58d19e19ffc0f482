from __future__ import annotations

from pathlib import Path

import pytest
import sqlalchemy as sa

from benchmarks.slow_link import Link, slow_link


def findings(ran, status):
    return {each["about"]: each["message"] for each in ran.json["findings"] if each["status"] == status}


def test_a_new_project_passes(cli, shop):
    cli("init", "--source", shop.url, "--no-docs")
    text = cli("check", "--strict").out
    assert "4 of 4 tables can be read" in text
    assert "shop.duckdb" in text
    assert not Path("shop.duckdb").exists()


@pytest.mark.parametrize(
    ("kind", "changes", "trips"),
    [("postgres", "scan", 1), ("logging_postgres", "log", 1), ("mysql", "scan", 4)],
)
def test_a_distant_table_costs_init_and_check_only_its_read(cli, request, kind, changes, trips):
    db, tables = request.getfixturevalue(kind), 60
    db.run(*(f"CREATE TABLE t{n} (id INT PRIMARY KEY, updated_at DATE)" for n in range(tables)))
    with slow_link(db.url, Link(round_trip=0.004)) as proxy:
        init = ["init", "--source", proxy.url, "--changes", changes, "--no-profile", "--no-docs"]
        for command in (init, ["check"]):
            proxy.requests.clear()
            cli(*command)
            assert len(proxy.requests) < tables * trips + 110
            assert (
                sum(b"sql-source" in each or b"_client_name" in each for each in proxy.requests) >= 4
            )  # logins


def test_a_cursor_with_no_index_is_a_warning(cli, db):
    db.run(
        *(f"CREATE TABLE {name} (id INT PRIMARY KEY, day DATE)" for name in ("slow", "quick", "serial_ids")),
        "CREATE INDEX second_place ON slow (id, day)",
        "CREATE INDEX first_place ON quick (day, id)",
    )
    cursors = {"slow": "day", "quick": "day", "serial_ids": "id"}
    settings = (f'sources.sql_database.{table}.incremental = "{column}"' for table, column in cursors.items())
    Path(".dlt/config.toml").write_text("\n".join(settings))
    assert list(findings(cli("check", "--source", db.url, "--json"), "warning")) == ["slow"]
    cli("check", "--source", db.url, "--strict", code=1)


def test_a_table_that_may_not_be_read_is_named(cli, postgres):
    url = sa.make_url(postgres.url)
    role = f"checker_{url.database}"
    postgres.run(
        "CREATE TABLE open (n INT); CREATE TABLE closed (n INT)",
        f"CREATE ROLE {role} LOGIN PASSWORD '{url.password}'; GRANT SELECT ON open TO {role}",
    )
    ran = cli("check", "--source", url.set(username=role).render_as_string(False), "--json", code=3)
    assert list(findings(ran, "failed")) == ["closed"]
    assert "Grant this login SELECT" in ran.out


def test_one_failure_does_not_hide_the_next(cli, shop):
    Path("expectations").mkdir()
    Path("expectations/orders.json").write_text("{")
    Path(".dlt/secrets.toml").write_text('sources.sql_database.orders.incremental = "updatd_at"')
    Path(".dlt/secrets.toml").chmod(0o644)
    Path("p.duckdb").write_text("not a database")
    ran = cli("check", "--source", shop.url, "--pipeline", "p", "--json", code=3)
    assert list(findings(ran, "failed")) == ["suite", "orders", "destination"]
    assert "chmod 600" in findings(ran, "warning")["settings"]


def test_a_destination_that_cannot_be_written_fails(cli, shop, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("DESTINATION__DUCKDB__CREDENTIALS", "file/copy.duckdb")
    ran = cli("check", "--source", shop.url, "--json", code=3)
    assert "Could not write" in findings(ran, "failed")["destination"]
