"""Every command and flag. This imports nothing heavy."""

from __future__ import annotations

import argparse
import datetime as dt
import re
import sys
from typing import Any, NoReturn

from sql_source.cli.result import USAGE_ERROR
from sql_source.cli.terminal import echo, one_line, without_passwords
from sql_source.core.durations import parse_duration

_EXIT_CODES = "Exit codes: 0 good, 1 a check failed, 2 usage or configuration, 3 source or destination."
_LONGEST_AGE = dt.timedelta(weeks=10_000)  # short enough to subtract from today


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, epilog=_EXIT_CODES, **options)
        # With no default here, these count wherever they stand on the line.
        shared = self.add_argument_group("for schedulers", argument_default=argparse.SUPPRESS)
        shared.add_argument("--json", action="store_true", help="print one JSON object")
        shared.add_argument("--strict", action="store_true", help="exit with 1 on warnings or quarantine too")
        shared.add_argument("--debug", action="store_true", help="show the traceback of an error")

    def error(self, message: str) -> NoReturn:
        if message.endswith("COMMAND"):  # it is missing
            message += f", which is one of {', '.join(self.commands.choices)}"
        echo(f"Error: {one_line(without_passwords(message))}. See {self.prog} --help.", sys.stderr)
        self.exit(USAGE_ERROR)

    def flag(self, name: str, help: str) -> None:
        self.add_argument(name, action="store_true", help=help)

    def option(self, name: str, metavar: str, help: str, **options: Any) -> None:
        self.add_argument(name, metavar=metavar, help=help, **options)

    def repeated(self, name: str, metavar: str, help: str) -> None:
        self.option(name, metavar, f"{help}; can be repeated", action="append", default=[])

    def command(self, name: str, function: str | None, help: str) -> Parser:
        """Add a subcommand. `function` names its handler as `module:name`, in this package."""
        if not hasattr(self, "commands"):
            self.commands = self.add_subparsers(title="commands", metavar="COMMAND", required=True)
        parser = self.commands.add_parser(name, help=help, description=f"{help[0].upper()}{help[1:]}.")
        parser.set_defaults(**{"command": function} if function else {})
        return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib import metadata  # slow, so only when asked

        echo(f"sql-source {metadata.version('sql-source')}")
        parser.exit()


class _OneOrSeveral(argparse.Action):
    """Keeps a value as it is, and makes a list of several."""

    def __call__(
        self, parser: Any, args: argparse.Namespace, value: Any, option_string: str | None = None
    ) -> None:
        earlier = getattr(args, self.dest)
        values = [earlier] if isinstance(earlier, str) else earlier
        setattr(args, self.dest, [*values, value] if values else value)


def defaults() -> argparse.Namespace:
    return argparse.Namespace(command=None, json=False, strict=False, debug=False)


def script() -> Parser:
    parser = Parser(description="Run this pipeline once.")
    parser.option("--refresh", "TABLE", "load these tables, or all, again from nothing", nargs="*")
    return parser


def command_line() -> Parser:
    root = Parser(prog="sql-source", description="Copy SQL tables into DuckDB, and check them on the way.")
    root.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    _init(root.command("init", "init:init", "start a project, or add what one lacks"))
    _load(root.command("load", "load:load", "load tables, with no script"))
    _pipeline(root.command("pipeline", None, "look at what a pipeline has loaded, and maintain it"))

    check = root.command(
        "check", "check:check", "test the configuration, connections, privileges and cursors"
    )
    _source(check)
    check.option("--script", "FILE", "test the tables that this script's source() returns")
    check.option("--pipeline", "NAME", "test only this pipeline's destination")

    profile = root.command("profile", "explore:profile", "describe tables or files, and propose checks")
    profile.option("names", "TABLE_OR_FILE", "by default, every table", nargs="*")
    _source(profile)
    profile.option("--datasource", "NAME", "profile this datasource's assets")
    profile.option(
        "--limit", "ROWS", "rows to read of each; 0 for all (100000)", type=number, default=100_000
    )
    profile.flag("--save", "write each proposed suite to expectations/, unless it has one of that name")

    checkpoint = root.command("checkpoint", None, "validate data against saved suites")
    checkpoint.command("run", "explore:checkpoint", "run a checkpoint").option("name", "NAME", "its name")

    root.command("docs", "explore:docs", "build Data Docs").flag("--open", "open them in a browser")
    return root


def _init(init: Parser) -> None:
    init.option("words", "[sql_database] DESTINATION", "such as duckdb, the default", nargs="*")
    _source(init)
    init.repeated("--table", "TABLE", "load only this table")
    init.option("--changes", "HOW", "scan or log, for every keyed table; by default a cursor where one fits")
    init.option("--files", "FOLDER", "take the data from the files in a folder")
    init.option("--spark", "FOLDER", "the same, and set the project up for Spark DataFrames too")
    init.flag("--skip-datasource", "set up no source: the script runs on a demo shop")
    init.option("--name", "NAME", "of the pipeline and the datasource; by default the database's")
    init.option("--slack-webhook", "URL", 'where to post failures; "" for nowhere')
    either = argparse.BooleanOptionalAction
    init.add_argument("--profile", action=either, help="propose checks from a sample; on by default")
    init.add_argument("--docs", action=either, help="build Data Docs; on by default")
    init.flag("--yes", "ask nothing, and take the defaults")


def _load(load: Parser) -> None:
    load.option("source", "SOURCE_URL", "the database; by default the configured one", nargs="?")
    load.option("destination", "DESTINATION", "a name such as duckdb, a .duckdb file or a URL", nargs="?")
    _schema(load)
    load.repeated("--table", "TABLE", "load only this table")
    load.repeated("--incremental", "[TABLE=]COLUMN", "the cursor, of one table or of all")
    load.option("--from", "VALUE", "the cursor's first value, inclusive", dest="start")
    load.option("--to", "VALUE", "where a backfill ends, exclusive", dest="end")
    load.repeated("--primary-key", "COLUMN", "the key, if not the table's own")
    load.option("--write-disposition", "HOW", "replace, append or merge; by default what keeps a true copy")
    load.option("--changes", "HOW", "scan or log: find the changes of a keyed table that has no cursor")
    load.option("--on-delete", "ACTION", "archive, remove or keep a row that has left the source")
    load.option("--audit-rows", "ROWS", "the most to audit in a run; 0 for no audit (2000000)", type=number)
    load.repeated("--suite", "PATH", "a suite's JSON file, or a folder of <table>.json files")
    load.option("--on-fail", "ACTION", "fail, quarantine or warn, in place of what the suites say")
    load.option("--pipeline", "NAME", "by default the database's name")
    load.option("--dataset", "NAME", "the schema to load into; by default <pipeline>_dataset")
    load.flag("--dry-run", "read and check, but write nothing")
    load.flag("--refresh", "load these tables again from nothing")
    load.flag("--source-moved", "the source is the same data at a new address")


def _pipeline(pipeline: Parser) -> None:
    pipeline.option("name", "NAME", "the pipeline's name")

    def action(name: str, module: str, help: str) -> Parser:
        parser = pipeline.command(name, f"{module}:{name}", help)
        parser.option("--destination", "DESTINATION", "if not where it last loaded: a name, a file or a URL")
        parser.option("--dataset", "NAME", "if not the one that it last loaded")
        return parser

    show = action("show", "status", "show tables, row counts, cursors, recent runs and sample rows")
    info = action("info", "status", "say where it loads, and how its last run went")
    action("status", "status", "say whether each table is right now; exit with 1 if one is not")
    action("state", "status", "print what the destination remembers of each table")
    quarantine = action("quarantine", "quarantine", "show or export the rows that checks kept out")
    replay = action("replay", "maintenance", "judge quarantined rows again, and load those that pass now")
    reconcile = action("reconcile", "maintenance", "compare whole tables with their source")
    prune = action("prune", "maintenance", "remove old results, Data Docs pages and packages")
    purge = action("purge", "maintenance", "drop the archives of deleted rows, <table>__deleted")
    drop = action("drop", "maintenance", "drop tables, with their quarantine, archives and cursors")

    for parser in (show, quarantine, replay, reconcile, purge, drop):
        parser.option("tables", "TABLE", "by default, every table", nargs="*")
    for parser in (show, quarantine):
        parser.option("--rows", "N", "sample rows to show of each table (3)", type=number, default=3)
    for parser in (replay, reconcile, drop):
        parser.option(
            "--script", "FILE", "whose source() gives the tables; by default the one that loaded them"
        )
        parser.option("--source", "URL", "for tables from `sql-source load`, whose password is not kept")
    info.option("--max-age", "AGE", "exit with 1 unless a run has succeeded within, say, 2h", type=age)
    quarantine.option("--output", "FILE", "write one table's rows to a .csv or .parquet file")
    reconcile.flag("--repair", "mend what differs, through the maps and checks")
    reconcile.flag("--keys-only", "read only keys: quicker, but blind to changed rows")
    reconcile.flag("--allow-empty", "let a repair empty a table whose source has no rows")
    prune.option("--older-than", "AGE", "such as 12h or 2w (30d)", type=age, default="30d")
    for parser in (purge, drop):
        parser.flag("--yes", "do not ask first")


def _source(parser: Parser) -> None:
    parser.option("--source", "URL", "the database; by default the configured one")
    _schema(parser)


def _schema(parser: Parser) -> None:
    help = "of the source, if not the login's default; can be repeated, or be '*' for all"
    parser.option("--schema", "SCHEMA", help, action=_OneOrSeveral)


def age(text: str) -> dt.timedelta:
    if (span := parse_duration(text)) is None or span > _LONGEST_AGE:
        raise argparse.ArgumentTypeError(f"{text!r} is not an age such as 90s, 15m, 2h, 30d or 2w")
    return span


def number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)
