"""A project on real dlt and GX, with a dbt model downstream, goes on after only its imports change."""

import re
import shutil
import sys
from pathlib import Path

import duckdb


def change_imports(script):
    text = script.read_text(encoding="utf-8").replace("import dlt\n", "import sql_source as dlt\n")
    script.write_text(re.sub(r"(?m)^(from|import) (dlt|great_expectations)\b", r"\1 sql_source", text))


def model(folder):
    with duckdb.connect(folder / "library.duckdb") as db:
        return db.execute("SELECT * EXCLUDE (load_id) FROM loan_events ORDER BY ALL").fetchall()


def test_the_model_and_the_checks_are_the_same_after_the_switch(sqlite, project, run, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__CREDENTIALS", sqlite.url)
    monkeypatch.setenv("DLT_DATA_DIR", str(project / "dlt_home"))
    sqlite.run(
        "CREATE TABLE members (id INTEGER PRIMARY KEY, name TEXT NOT NULL)",
        "CREATE TABLE books (id INTEGER PRIMARY KEY, title TEXT, updated_at DATETIME)",
        """CREATE TABLE loans (id INTEGER PRIMARY KEY, book_id INTEGER, member_id INTEGER, days INTEGER,
            fee DECIMAL(6, 2), updated_at DATETIME)""",
        "INSERT INTO members VALUES (1, 'North branch'), (2, 'South branch')",
        "INSERT INTO books VALUES (1, 'Atlas', '2024-01-01'), (2, 'Almanac', '2024-01-02')",
        "INSERT INTO loans VALUES (1, 1, 1, 14, 0.5, '2024-02-01'), (2, 2, 2, 7, NULL, '2024-02-02')",
    )
    theirs, ours = project / "theirs", project / "ours"
    shutil.copytree(Path(__file__).parent / "library", theirs)
    (theirs / ".dlt").mkdir()
    run(sys.executable, "load.py", folder=theirs)
    run("dbt", "run", folder=theirs)

    shutil.copytree(theirs, ours)
    for script in ours.glob("*.py"):
        change_imports(script)
    sqlite.run(
        "DELETE FROM loans WHERE id = 1",
        "UPDATE loans SET days = 45, updated_at = '2024-03-01' WHERE id = 2",
        "INSERT INTO loans VALUES (3, 1, 1, 21, 1.25, '2024-03-02')",
        "UPDATE books SET title = 'Atlas, revised', updated_at = '2024-03-01' WHERE id = 1",
        "UPDATE members SET name = 'Harbour branch' WHERE id = 2",
    )
    printed = {}
    # The second Python has neither dlt nor GX.
    for folder, python in ((theirs, sys.executable), (ours, "python")):
        printed[folder] = [run(python, script, folder=folder) for script in ("load.py", "check.py")]
        run("dbt", "run", folder=folder)

    assert printed[ours] == printed[theirs]
    assert printed[ours][0] == "New loans: [(2,), (3,)]\n"
    assert "expect_column_values_to_be_between False [45]" in printed[ours][1]
    assert model(ours) == model(theirs)
    assert [(row[0], *row[3:]) for row in model(ours)] == [
        (1, "Atlas", "North branch", 1),
        (2, "Almanac", "South branch", 1),
        (2, "Almanac", "Harbour branch", 2),
        (3, "Atlas, revised", "North branch", 2),
    ]
