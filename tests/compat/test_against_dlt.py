"""The installed dlt is the oracle: its signatures, and the rows that it loads."""

import inspect
import re
import runpy
import sys
import warnings
from collections import Counter
from pathlib import Path

import duckdb
import pytest

import sql_source
from sql_source.compat.dlt import arguments, columns, dataset, left_out

PROGRAM = Path(__file__).parent / "dlt_programs" / "library.py"
PAGE = (Path(__file__).parents[2] / "docs" / "from-dlt.md").read_text(encoding="utf-8")


def tables(file):
    with duckdb.connect(file, read_only=True) as db:
        names = db.sql("SELECT table_name FROM duckdb_tables() WHERE schema_name = 'lending'").fetchall()
        own = "COLUMNS(lambda c: NOT starts_with(c, '_dlt_'))"
        found = {name: db.sql(f"SELECT {own} FROM lending.{name}") for (name,) in names if name[0] != "_"}
        return {
            name: Counter(filled(rows.columns, row) for row in rows.fetchall())
            for name, rows in found.items()
        }


def filled(names, row):
    """dlt keeps the columns that a map or a query drops, with no values."""
    return frozenset((name, repr(value)) for name, value in zip(names, row, strict=True) if value is not None)


def test_a_program_loads_the_same_rows_with_only_its_imports_changed(dlt, project, capsys, monkeypatch):
    (theirs := project / "theirs").mkdir()
    monkeypatch.setenv("DLT_DATA_DIR", str(theirs))
    (theirs / "library.py").write_text(text := PROGRAM.read_text(encoding="utf-8"))
    with monkeypatch.context() as there, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # dlt's own
        there.chdir(theirs)
        runpy.run_path("library.py")
    printed = capsys.readouterr().out

    text = re.sub(r"^from dlt\b", "from sql_source", text, flags=re.MULTILINE)
    Path("library.py").write_text(text.replace("import dlt\n", "import sql_source as dlt\n"))
    runpy.run_path("library.py")
    assert capsys.readouterr().out == printed
    expected = tables(theirs / "copy.duckdb")
    assert len(expected) == 11
    ours = tables("copy.duckdb")
    assert len(ours["openings"]) == 3  # its times stay text here, but not in a table that is taken over
    assert ours | {"openings": expected["openings"]} == expected

    # The same history again, over dlt's own dataset, ends in the same rows.
    Path("library.db").unlink()
    (theirs / "copy.duckdb").replace("copy.duckdb")
    runpy.run_path("library.py")
    assert tables("copy.duckdb") == expected


def find(module, path):
    for name in path.split("."):
        module = getattr(module, name)
    return module


CALLS = [
    *("pipeline", "run", "attach", "source", "resource", "sources.incremental", "config.get"),
    *(f"sources.sql_database.{name}" for name in ("sql_database", "sql_table", "engine_from_credentials")),
    "sources.sql_database.sql_database.clone",
    *(f"destinations.{name}" for name in ("duckdb", "postgres", "sqlalchemy", "filesystem")),
]
CLASSES = {
    "pipeline.Pipeline": left_out.PIPELINE,
    "extract.DltResource": left_out.RESOURCE,
    "extract.DltSource": left_out.SOURCE,
}
INNER = re.compile(
    "_|validate_|compute_tables|.*_nested_|add_input|get_extra_placeholders"
)  # for dlt's own steps to call


@pytest.fixture(scope="module")
def dlt():
    import dlt.sources.sql_database

    return dlt


def lacking(theirs, ours):
    """dlt's arguments that `ours` does not name. A `**options` does not count."""
    wanted = inspect.signature(theirs.__init__ if inspect.isclass(theirs) else theirs).parameters.values()
    names = {each.name for each in wanted if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    return {name for name in names - {"self", *inspect.signature(ours).parameters} if name[0] != "_"}


@pytest.mark.parametrize("path", CALLS)
def test_each_argument_of_a_function_is_taken_or_refused(dlt, path):
    ours = type(sql_source.pipeline("p")).run if path == "run" else find(sql_source, path)
    assert lacking(find(dlt, path), ours) == set()


@pytest.mark.parametrize("path", CLASSES)
def test_each_method_and_its_arguments_are_taken_or_refused(dlt, path):
    module, name = path.split(".")
    theirs = getattr(sys.modules[f"dlt.{module}"], name)
    ours = getattr(__import__(f"sql_source.{module}", fromlist=[name]), name)
    methods = {name for name, _ in inspect.getmembers(theirs, inspect.isfunction) if not INNER.match(name)}
    missing = {name: "all" for name in methods - CLASSES[path].keys() if not hasattr(ours, name)}
    missing |= {
        name: found
        for name in methods.intersection(dir(ours))
        if (found := lacking(getattr(theirs, name), getattr(ours, name)))
    }
    assert missing == {}


def test_each_way_to_read_the_destination_is_taken_or_refused(dlt):
    from dlt.destinations.sql_client import SqlClientBase

    for theirs, ours, refused in (
        (dlt.Dataset, dataset.DltDataset, left_out.DATASET),
        (dlt.Relation, dataset.DltRelation, left_out.RELATION),
        (SqlClientBase, dataset.DltSqlClient, left_out.SQL_CLIENT),
    ):
        assert {name for name in dir(theirs) if name[0] != "_"} - {*dir(ours), *refused} == set()


def test_each_name_and_option_is_taken_or_refused(dlt):
    from dlt.common.schema import typing

    for module, names in (
        ("", set(dlt.__all__) - {"__version__"}),
        ("destinations", dlt.destinations.__all__),
        ("sources.sql_database", dlt.sources.sql_database.__all__),
    ):
        for name in names:
            try:
                find(sql_source, f"{module}.{name}".lstrip("."))
            except ImportError as refusal:
                assert (left_out.NAMES | left_out.DESTINATIONS)[name] in str(refusal) or name == "destination"
    own = {"disposition", "strategy", "validity_column_names", *arguments.NO_EFFECT_OPTIONS}
    options = {*typing.TScd2StrategyDict.__annotations__, *typing.TDeleteInsertStrategyDict.__annotations__}
    options |= typing.TUpsertStrategyDict.__annotations__.keys()
    assert options == own | arguments.DISPOSITION_OPTIONS.keys()
    hints = {name for name in typing.TColumnSchema.__annotations__ if not name.startswith("x-")}
    assert hints == {*columns.TAKEN, *columns.NO_EFFECT, "incremental"}


def test_the_page_names_all_that_has_no_effect_or_is_refused():
    names = {*arguments.NO_EFFECT, *arguments.REFUSED, *arguments.DISPOSITION_OPTIONS, *arguments.VALUES}
    names |= {*arguments.NO_EFFECT_OPTIONS, *columns.NO_EFFECT}
    names |= {*left_out.NAMES, *left_out.RESOURCE, *left_out.SOURCE, *left_out.LOAD_INFO}
    assert names - set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`\n]+)`", PAGE)))) == set()
