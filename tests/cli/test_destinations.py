from __future__ import annotations

from pathlib import Path

import pytest

from tests.servers import PASSWORD


@pytest.fixture(params=["postgres", "mysql", "sqlite", "sqlalchemy", "folder", "s3"])
def destination(request, monkeypatch):
    """What `load` is given. A server's URL is in the settings, since a pipeline keeps no password."""
    if request.param in ("postgres", "mysql", "sqlalchemy"):
        server = request.getfixturevalue(request.param.replace("sqlalchemy", "postgres"))
        monkeypatch.setenv(f"DESTINATION__{request.param.upper()}__CREDENTIALS", server.url)
        monkeypatch.setenv(f"DESTINATION__{request.param.upper()}__LOCK_TIMEOUT", "5")
        return request.param
    if request.param == "s3":
        return request.getfixturevalue("s3")
    return {"sqlite": "sqlite:///out/copy.db", "folder": "file://out"}[request.param]


def test_every_command_works_on_each_destination(cli, shop, suite, destination, project):
    def pipeline(*argv, code=0):
        return cli("pipeline", "p", *argv, "--json", code=code).json

    load = ["load", shop.url, destination, "--pipeline", "p", "--dataset", project.name[-30:]]
    load += [
        "--table",
        "customers",
        "--incremental",
        "updated_at",
        "--suite",
        suite,
        "--on-fail",
        "quarantine",
    ]
    cli(*load)
    cli(*load)
    table = pipeline("show")["tables"]["customers"]
    assert (table["rows"], table["quarantined"], len(table["sample"])) == (197, 3, 3)
    assert pipeline("info", "--max-age", "1h")["stale"] is False
    assert pipeline("state")["tables"]["customers"]["mark"] == table["mark"]
    assert list(pipeline("quarantine")["tables"]["customers"]["failed"].values()) == [3]
    pipeline("quarantine", "--output", "bad.csv")
    assert len(Path("bad.csv").read_text().splitlines()) == 4
    cli("check", "--source", shop.url)

    suite.write_text(suite.read_text().replace("@", "."))
    assert pipeline("replay")["tables"]["customers"]["rows_loaded"] == 3
    shop.run("DELETE FROM customers WHERE id = 1")
    assert pipeline("reconcile", "--repair")["tables"]["customers"]["extra"] == 1
    assert pipeline("prune", "--older-than", "0s")["runs"] == 3
    assert [run["failed_tables"] for run in pipeline("show")["runs"]] == [0]
    assert pipeline("drop", "--yes")["dropped"] == ["customers"]
    assert pipeline("show")["tables"] == {}


def test_a_server_that_was_given_by_url_is_asked_for_and_never_mistaken(cli, shop, postgres, monkeypatch):
    cli("load", shop.url, postgres.url, "--table", "products")
    assert PASSWORD not in Path("uncommitted/pipelines/shop.json").read_text()
    assert "set DESTINATION__POSTGRES__CREDENTIALS" in cli("pipeline", "shop", "show", code=2).err
    assert "Black kettle" in cli("pipeline", "shop", "show", "--destination", postgres.url).out
    monkeypatch.setenv("DESTINATION__POSTGRES__CREDENTIALS", f"{postgres.url.rpartition('/')[0]}/postgres")
    assert "Say which you mean" in cli("pipeline", "shop", "drop", "--yes", code=2).err
