from __future__ import annotations

from pathlib import Path

import sqlalchemy as sa


def findings(ran, status):
    return {each["about"]: each["message"] for each in ran.json["findings"] if each["status"] == status}


def test_a_new_project_passes(cli, shop):
    cli("init", "--source", shop.url, "--no-docs")
    text = cli("check", "--strict").out
    assert "4 of 4 tables can be read" in text
    assert "shop.duckdb" in text
    assert not Path("shop.duckdb").exists()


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
