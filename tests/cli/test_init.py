from __future__ import annotations

import json
import re
import runpy
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
import sqlalchemy as sa

from sql_source import Suite, get_context, pipeline
from sql_source.cli import scheduled
from sql_source.destinations.registry import BY_NAME
from tests.servers import PASSWORD

SCRIPT = "sql_database_pipeline.py"
NOTEBOOKS = ("create_expectations", "integrate_validation_into_pipeline")


def run_script():
    return runpy.run_path(SCRIPT)["load"]()


def loaded(info):
    return {name: table.rows_loaded for name, table in info.tables.items()}


def files(folder=Path()):
    return {str(file): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_with_no_source_the_script_loads_the_demo_shop_from_any_folder(
    cli, python, project, tmp_path_factory
):
    cli("init", "sql_database", "duckdb")
    first = python(project / SCRIPT, "--json", cwd=tmp_path_factory.mktemp("cron")).json
    assert first["tables"]["orders"]["rows_loaded"] == 1000
    assert first["tables"]["customers"]["rows_quarantined"] == 3
    assert set(loaded(run_script()).values()) == {0}
    assert cli("pipeline", "demo_shop", "show", "--json").json["tables"]["customers"]["rows"] == 197


def test_the_demo_script_turns_to_the_credentials_once_there_are_some(cli, sqlite):
    sqlite.run("CREATE TABLE orders (n INT)", "INSERT INTO orders VALUES (1)")
    cli("init")
    run_script()
    assert "sql-source pipeline sql_database show" in cli("init", "--source", sqlite.url).out
    assert loaded(run_script()) == {"orders": 1}


def test_it_proposes_a_cursor_only_where_one_will_see_updates(cli, db):
    db.run(
        "CREATE TABLE orders (id INT PRIMARY KEY, created_at TIMESTAMP NULL, updated_at TIMESTAMP NULL)",
        "CREATE TABLE codes (code VARCHAR(9) NOT NULL UNIQUE, last_modified DATE)",
        "CREATE TABLE users (id INT PRIMARY KEY, password_changed_at DATE)",
        "CREATE TABLE loose (n INT UNIQUE, updated_at DATE)",
        "INSERT INTO orders VALUES (1, '2024-01-01 00:00:00', '2024-01-02 00:00:00')",
        "INSERT INTO codes VALUES ('a', '2024-01-01')",
    )
    ran = cli("init", "duckdb", "--source", db.url, "--name", "mine", "--json")
    assert {name: (each["cursor"], each["key"]) for name, each in ran.json["tables"].items()} == {
        "orders": ("updated_at", ["id"]),
        "codes": ("last_modified", ["code"]),
        "users": (None, ["id"]),
        "loose": (None, []),
    }
    assert {each.on_fail for each in Suite.load("expectations/orders.json").expectations} == {"warn"}
    first = run_script()
    assert [first.tables[name].disposition for name in ("codes", "users", "loose")] == [
        "merge",
        "merge",
        "replace",
    ]
    assert all(table.validation.success and table.validation.results for table in first.tables.values())
    assert loaded(run_script())["orders"] == 0
    assert Path(ran.json["docs"].removeprefix("file://")).exists()
    assert [name for name, text in files().items() if PASSWORD.encode() in text] == (
        [] if db.kind == "sqlite" else [".dlt/secrets.toml"]
    )


def test_the_script_keeps_every_table_equal_to_its_source(cli, db):
    kinds = {
        "dated": "id INT PRIMARY KEY, n INT, updated_at DATE",
        "keyed": "id INT PRIMARY KEY, n INT, born DATE",
        "coded": "id INT NOT NULL UNIQUE, n INT, born DATE",
        "loose": "id INT, n INT, updated_at DATE",
    }
    tables = {name + suffix: columns for name, columns in kinds.items() for suffix in ("", "_emptied")}
    for name, columns in tables.items():
        db.run(
            f"CREATE TABLE {name} ({columns})",
            f"INSERT INTO {name} VALUES (1, 1, '2020-01-01'), (2, 2, '2021-01-01'), (3, 3, '2024-01-01')",
        )
    cli("init", "--source", db.url, "--name", "mine", "--no-profile", "--no-docs")
    run_script()
    for name in kinds:
        db.run(
            f"DELETE FROM {name} WHERE id = 1",
            f"UPDATE {name} SET n = 20 WHERE id = 2",
            f"INSERT INTO {name} VALUES (4, 4, '2019-01-01')",
            f"{'DELETE FROM' if db.kind == 'sqlite' else 'TRUNCATE'} {name}_emptied",
        )
    info, copy = run_script(), pipeline("mine").dataset()
    assert [info.tables[name].rows_loaded for name in kinds] == [2, 2, 2, 3]
    for query in (f"SELECT id, n FROM {name} ORDER BY id" for name in tables):
        assert copy(query).fetchall() == db.rows(query), query
    assert copy("SELECT DISTINCT _dlt_load_id FROM loose WHERE id = 4").fetchall() == [(info.dlt_load_id,)]
    assert {name for name in copy.tables if "__" in name} == {"dated__deleted", "dated_emptied__deleted"}


def test_another_schema_and_a_table_that_may_not_be_read(cli, postgres):
    url = sa.make_url(postgres.url)
    role = f"reader_{url.database}"
    postgres.run(
        "CREATE SCHEMA sales; CREATE TABLE sales.open (n INT); CREATE TABLE sales.closed (n INT)",
        "CREATE TABLE sales.bare ()",
        f"CREATE ROLE {role} LOGIN PASSWORD 'p@ss #${{x}}%'",
        f"GRANT USAGE ON SCHEMA sales TO {role}; GRANT SELECT ON sales.open TO {role}",
    )
    source = f"postgresql://{role}:p@ss #${{x}}%@{url.host}:{url.port}/{url.database}"
    ran = cli("init", "--source", source, "--schema", "sales", "--name", "mine", "--strict", code=1)
    assert "closed is left out" in ran.out
    assert "bare is left out" in ran.out
    assert "p@ss" not in ran.out + ran.err
    assert loaded(run_script()) == {"open": 0}
    assert "open" in get_context().get_datasource("mine").get_asset_names()


def test_odd_names_stay_text(cli, sqlite):
    names = ['a"b\nimport os; os.abort()', "../up", "{{ 1 }} \\N", "заказы\x1b[31m"]
    for name in names:
        quoted = name.replace('"', '""')
        sqlite.run(f'CREATE TABLE "{quoted}" (id INT PRIMARY KEY, "Updated At" DATETIME)')
    ran = cli("init", "--source", sqlite.url)
    assert "\x1b" not in ran.out
    resources = runpy.run_path(SCRIPT)["source"]().resources
    assert sorted(resources) == sorted(names)
    assert all(each.hints.incremental and each.suite.expectations for each in resources.values())


def test_a_table_that_comes_later_is_merged_too(cli, shop):
    cli("init", "--source", shop.url, "--no-profile", "--no-docs")
    shop.run("CREATE TABLE later (id INTEGER PRIMARY KEY)", "INSERT INTO later VALUES (1)")
    assert (loaded(run_script())["later"], loaded(run_script())["later"]) == (1, 0)


def test_run_again_it_changes_nothing(cli, shop):
    cli("init", "--source", shop.url, "--no-docs")
    for name in (SCRIPT, ".dlt/config.toml", ".dlt/secrets.toml", ".gitignore", "requirements.txt"):
        Path(name).write_text(f"# mine\n{Path(name).read_text()}# mine too\n")
    Path("expectations/orders.json").write_text('{"expectations": []}')
    before = files()
    assert set(cli("init", "--source", shop.url, "--no-docs", "--json").json["files"].values()) == {"kept"}
    assert set(cli("init", "duckdb", "--json").json["files"].values()) == {"kept"}
    assert files() == before


def test_it_adds_to_files_that_were_there_and_keeps_what_they_say(cli, shop):
    Path(".gitignore").write_text("mine")
    Path(".dlt/secrets.toml").write_text("# a note\n[other]\nkey = 1 # kept\n")
    cli("init", "--source", shop.url, "--slack-webhook", "http://127.0.0.1:1/hook", "--no-profile")
    assert Path(".gitignore").read_text().startswith("mine\n.dlt/secrets.toml\n")
    assert {"# a note", "key = 1 # kept"} <= set(Path(".dlt/secrets.toml").read_text().splitlines())
    assert get_context().config.get("validation_notification_slack_webhook") == "http://127.0.0.1:1/hook"
    assert Path(".dlt/secrets.toml").stat().st_mode & 0o777 == 0o600
    assert list(Path("expectations").glob("*.json")) == []


def test_a_teammates_clone_gets_only_what_git_ignores(cli, shop, tmp_path_factory, monkeypatch):
    cli("init", "--source", shop.url)
    run_script()
    subprocess.run(["git", "init", "-q"], check=True)
    tracked = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], text=True).split()
    clone = tmp_path_factory.mktemp("clone")
    for name in tracked:
        (clone / name).parent.mkdir(exist_ok=True)
        shutil.copy(name, clone / name)
    monkeypatch.chdir(clone)
    changes = cli("init", "--source", shop.url, "--json").json["files"]
    assert [name for name in changes if changes[name] != "kept"] == [
        ".dlt/secrets.toml",
        "uncommitted/.gitignore",
    ]
    assert Path(".dlt/secrets.toml").stat().st_mode & 0o777 == 0o600
    assert loaded(run_script())["orders"] == 1000


@pytest.mark.parametrize("destination", BY_NAME)
def test_each_destination_has_a_place_for_its_settings(cli, destination):
    cli("init", "sql_database", destination)
    assert f'destination="{destination}"' in Path(SCRIPT).read_text()
    assert f"# destination.{destination}." in Path(".dlt/secrets.toml").read_text()
    assert get_context().config.get("destination_name") == destination


@pytest.mark.parametrize("kind", ["demo", "sql", "files"])
def test_the_notebooks_run(cli, shop, monkeypatch, kind):
    Path("data").mkdir()
    Path("data/people.csv").write_text("id,name\n1,Ada\n2,Dev\n")
    cli("init", *{"demo": [], "sql": ["--source", shop.url], "files": ["--files", "data"]}[kind])
    monkeypatch.chdir("notebooks")
    for name in NOTEBOOKS:
        scope = {}
        for cell in json.loads(Path(f"{name}.ipynb").read_text())["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), scope)
    assert scope["result"].status == "checked"
    assert "1 of 1 batches passed" in cli("checkpoint", "run", *get_context().list_checkpoints()).out


def test_a_notebook_that_was_deleted_comes_back_for_the_projects_own_source(cli, shop):
    cli("init", "--source", shop.url, "--no-profile", "--no-docs")
    shutil.rmtree("notebooks")
    cli("init")
    assert r"get_datasource(\"shop\")" in Path("notebooks/create_expectations.ipynb").read_text()


def test_a_folder_of_files_loads(cli):
    Path("data").mkdir()
    Path("data/people.csv").write_text("id,name\n1,Ada\n2,Dev\n")
    cli("init", "--spark", "data")
    assert loaded(run_script()) == {"people": 2}
    assert "Profile of people" in cli("profile").out


@pytest.mark.parametrize(
    ("origin", "line"),
    [
        ({"url": "file:///d/s.whl", "archive_info": {}}, "sql-source[s3] @ file:///d/s.whl"),
        (
            {"url": "https://me:token@git.example/s", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "sql-source[s3] @ git+https://git.example/s@abc",
        ),
        (None, "sql-source[s3]==1.2"),
    ],
)
def test_requirements_name_where_this_copy_came_from(cli, tmp_path_factory, monkeypatch, origin, line):
    installed = tmp_path_factory.mktemp("installed")
    (installed / "METADATA").write_text("Version: 1.2\nProvides-Extra: s3\nProvides-Extra: spark\n")
    if origin:
        (installed / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(metadata, "distribution", lambda name: metadata.Distribution.at(installed))
    cli("init", "filesystem")
    assert Path("requirements.txt").read_text().splitlines()[-1] == line


def test_requirements_add_a_driver_that_is_not_ours(cli, postgres):
    postgres.run("CREATE TABLE t (n INT)")
    cli("init", "--source", postgres.url.replace("://", "+psycopg://"), "--no-profile", "--no-docs")
    assert Path("requirements.txt").read_text().splitlines()[1:] == ["psycopg[binary]"]


@pytest.mark.parametrize(
    ("argv", "code", "message"),
    [
        (["dukdb"], 2, "Did you mean 'duckdb'"),
        (["postgresql://me:hunter2@host/db"], 2, "a URL after --source"),
        (["--source", "hunter2"], 2, "not a database URL"),
        (["--source", "sqlite:///missing.db"], 3, "no SQLite file"),
        (["--source", "sqlite:///a.db", "--files", "."], 2, "only one of"),
        (["--files", ".dlt"], 2, "holds no CSV"),
        (["--table", "orders"], 2, "--source"),
        (["--slack-webhook", "hunter2"], 2, "must be a URL"),
    ],
)
def test_bad_input_writes_nothing(cli, argv, code, message):
    ran = cli("init", *argv, code=code)
    assert message in ran.err
    assert "hunter2" not in ran.err
    assert files() == {}


def test_on_a_terminal_it_asks_and_hides_the_secrets(on_terminal, postgres):
    postgres.run("CREATE TABLE orders (id INT PRIMARY KEY)", "INSERT INTO orders VALUES (1)")
    url = sa.make_url(postgres.url)
    dialogue = [
        ("Where is your data?", "9"),
        ("from 1 to 4", ""),
        ("Which database?", "1"),
        ("Host", url.host),
        ("Port", url.port),
        ("User name", url.username),
        ("Password", url.password),
        ("Database", url.database),
        ("short name", "My Shop"),
        ("Slack", "http://127.0.0.1:1/hidden-hook"),
        ("Profile", ""),
        ("Data Docs", "n"),
    ]
    shown = on_terminal(["init", "duckdb"], dialogue)
    assert not re.search(f"{PASSWORD}|hidden-hook", shown)
    assert Path("expectations/orders.json").exists()
    assert not Path("uncommitted/data_docs").exists()
    assert scheduled(run_script, []) == 0
    assert Path("my_shop.duckdb").exists()


def test_the_first_data_docs_keep_no_values_that_look_personal(cli, shop):
    cli("init", "--source", shop.url)
    kept = "".join(file.read_text() for file in Path("uncommitted").rglob("*.*") if file.is_file())
    assert "@example.com" not in kept and "Kowalski" not in kept
    assert "kitchen" in kept
