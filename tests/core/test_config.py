"""Where settings come from, seen through the public API where it shows."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy as sa

from sql_source import ConfigError, sql_database, sql_table
from sql_source.core.config import Config, flag, project_folder, strings
from tests.databases import Database

CREDENTIALS = "SOURCES__SQL_DATABASE__CREDENTIALS"


def write(**files: str) -> None:
    for name, text in files.items():
        Path(f".dlt/{name}.toml").write_text(text, encoding="utf-8")


def database(name: str) -> str:
    """A SQLite file whose table `t` holds its name."""
    db = Database("sqlite", f"sqlite:///{name}.db")
    db.run(f"CREATE TABLE t AS SELECT '{name}' AS place")
    return db.url


def place(credentials=None) -> str:
    (row,) = sql_table(credentials, "t")
    return row["place"]


def test_the_first_place_wins(monkeypatch):
    write(config=f'sources.sql_database.credentials = "{database("config")}"')
    assert place() == "config"
    write(secrets=f'[sources.sql_database]\ncredentials = "{database("secrets")}"')
    assert place() == "secrets"
    monkeypatch.setenv(CREDENTIALS, database("environment"))
    assert place() == "environment"
    monkeypatch.setenv("SOURCES__SQL_DATABASE__T__CREDENTIALS", database("own"))
    assert place() == "own"
    assert place(database("argument")) == "argument"


def test_a_table_of_credentials_gathers_its_parts(postgres, monkeypatch):
    url = sa.make_url(postgres.url)
    write(
        config=f"""
            [sources.sql_database.credentials]
            drivername = "postgresql"
            host = "{url.host}"
            database = "{url.database}"
            password = "stale"
            query.application_name = "nightly"
        """,
        secrets=f'[sources.sql_database.credentials]\nusername = "{url.username}"\nport = {url.port}',
    )
    monkeypatch.setenv(f"{CREDENTIALS}__PASSWORD", url.password)
    query = "SELECT current_setting('application_name') AS name"
    assert list(sql_table(table="t", query=query)) == [{"name": "nightly"}]


def test_a_url_takes_its_password_from_elsewhere(monkeypatch):
    write(config='sources.sql_database.credentials = "mysql://app@127.0.0.1/shop"')
    expected = {"url": "mysql://app@127.0.0.1/shop", "password": "p%41"}
    monkeypatch.setenv(f"{CREDENTIALS}__PASSWORD", "p%41")
    assert Config().get("sources", "sql_database", "credentials") == expected


def test_missing_credentials_say_where_we_looked():
    with pytest.raises(ConfigError, match=rf"(?s){CREDENTIALS}.*secrets.toml \(no such file\).*write this"):
        sql_database()


def test_settings_of_the_source_and_of_one_table(sqlite, monkeypatch):
    sqlite.run(
        *(f'CREATE TABLE "{name}" AS SELECT 1 AS a' for name in ("schema", "credentials", "t", "other"))
    )
    write(
        config=f"""
            [sources.sql_database]
            credentials = {{ url = "{sqlite.url}", query.timeout = 1 }}
            schema.excluded_columns = []
            t.query = "SELECT a + 1 AS a FROM t"
        """
    )
    monkeypatch.setenv("SOURCES__SQL_DATABASE__TABLE_NAMES", "schema, credentials,T")
    found = {name: list(resource) for name, resource in sql_database().resources.items()}
    assert found == {"schema": [{"a": 1}], "credentials": [{"a": 1}], "t": [{"a": 2}]}


def test_references(monkeypatch):
    monkeypatch.setenv("WHO", "app")
    write(
        secrets='[login]\npassword = "s3cret"',
        config='a = "${WHO}:${login.password}"\nb = "${login}"\nc = "$${WHO}"\nd = "${d}"',
    )
    assert [Config().get(name) for name in "abc"] == ["app:s3cret", {"password": "s3cret"}, "${WHO}"]
    with pytest.raises(ConfigError, match=r"refers to \$\{d\}"):
        Config().get("d")


def test_a_password_in_the_environment_is_taken_as_it_is(monkeypatch):
    monkeypatch.setenv(f"{CREDENTIALS}__PASSWORD", "a${b}$${c")
    assert Config().get("sources", "sql_database", "credentials") == {"password": "a${b}$${c"}


@pytest.mark.parametrize(
    ("toml", "kind", "expected"),
    [
        ('"12"', int, 12),
        ("false", flag, False),
        ('"Yes"', flag, True),
        ('"a, b"', strings, ("a", "b")),
        ("""'["a,b"]'""", strings, ("a,b",)),
    ],
)
def test_kinds(toml, kind, expected):
    write(config=f"x = {toml}")
    assert Config().value("x", kind=kind, default=None) == expected


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('sources.sql_database.max_connections = "many"', "max_connections must be a whole number"),
        ("sources.sql_database.max_connections = 0", "1 or more"),
        ('sources.sql_database.include_views = "perhaps"', "must be true or false"),
        ("\npassword = s3cret", "not valid TOML at line 2"),
    ],
)
def test_a_wrong_setting(sqlite, toml, message):
    write(secrets=toml)
    with pytest.raises(ConfigError, match=message) as caught:
        sql_database(sqlite.url)
    assert "s3cret" not in str(caught.value)


def test_the_project_is_found_from_below_or_named(project, monkeypatch):
    (below := project / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(below)
    assert project_folder() == project
    monkeypatch.setenv("DLT_PROJECT_DIR", str(below))
    assert project_folder() == below


def test_a_script_finds_its_project_from_anywhere(project):
    write(secrets=f'sources.sql_database.credentials = "{database("here")}"')
    (script := project / "job.py").write_text("import sql_source; print(*sql_source.sql_table(table='t'))")
    done = subprocess.run([sys.executable, script], cwd="/", capture_output=True, text=True, check=True)
    assert done.stdout == "{'place': 'here'}\n"


@pytest.mark.parametrize(
    ("first", "levels", "times", "message"),
    [
        ("x", 8, 10, "limit of 10,000 references"),
        ("", 8, 10, "limit of 10,000 references"),
        ("x" * 100_000, 2, 10, "1,000,000 characters"),
        ("x", 400, 1, "more than 32 levels"),
    ],
    ids=["tenfold", "blank", "long", "chain"],
)
def test_references_that_grow_without_measure_are_refused(first, levels, times, message):
    lines = (f'v{n + 1} = "{f"${{v{n}}}" * times}"' for n in range(levels))
    write(config="\n".join([f'v0 = "{first}"', *lines]))
    assert Config().get("v1") == first * times
    with pytest.raises(ConfigError, match=message):
        Config().get(f"v{levels}")


@pytest.mark.parametrize("levels", [40, 900, 100_000])
@pytest.mark.parametrize("shape", ["arrays", "inline tables", "key", "heading"])
def test_deeply_nested_toml_is_refused(shape, levels):
    texts = {
        "arrays": f"a = {'[' * levels}{']' * levels}",
        "inline tables": f"a = {'{a = ' * levels}1{'}' * levels}",
        "key": f"{'a.' * levels}a = 1",
        "heading": f"[{'a.' * levels}a]",
    }
    write(config=texts[shape])
    with pytest.raises(ConfigError, match=r"config\.toml nests more than 32 levels"):
        Config().get("a")
