"""`sql-source profile`, `checkpoint run` and `docs`."""

from __future__ import annotations

import re
import webbrowser
from argparse import Namespace
from pathlib import Path
from typing import Any

from sql_source.cli import places, survey
from sql_source.cli.outcome import CHECK_FAILED, GOOD, Outcome
from sql_source.core.config import Config
from sql_source.core.naming import snake_case
from sql_source.explore import profile as profiler
from sql_source.explore import suites
from sql_source.explore.context import DataContext
from sql_source.extract.database import Database
from sql_source.flow.hints import SECTION
from sql_source.report import archive


def profile(args: Namespace) -> Outcome:
    config = Config()
    data, notes = _data(args, config)
    has_warnings, found = bool(notes), []
    for name, rows in data.items():
        found.append(each := profiled(rows, name, args.limit or None))
        archive.save_profile(config, each)
        if args.save and (file := suite_file(config, name)).exists():
            notes.append(f"Kept {file} as it is. Delete it to save a new proposal.")
        elif args.save:
            notes.append(f"Wrote {each.suite.save(file)}")
    notes.append("To see histograms and the proposed checks, run: sql-source docs")
    facts = {"profiles": [each.to_json_dict() for each in found] if args.json else [], "notes": notes}
    return Outcome("\n\n".join([*map(str, found), "\n".join(notes)]), facts, GOOD, has_warnings)


def checkpoint(args: Namespace) -> Outcome:
    result = DataContext().run_checkpoint(args.name)
    results = [each for validation in result.list_validation_results() for each in validation.results]
    stops = any(not each.success and each.expectation_config.on_fail == "fail" for each in results)
    return Outcome(str(result), result.to_json_dict(), CHECK_FAILED if stops else GOOD, not result.success)


def docs(args: Namespace) -> Outcome:
    address = DataContext().build_data_docs()["local_site"]
    if args.open:
        webbrowser.open(address)
    return Outcome(f"Data Docs: {address}", {"index": address})


def profiled(rows: Any, name: str, limit: int | None) -> profiler.Profile:
    """Proposed checks only warn, until someone who knows the data promotes them."""
    return profiler.profile(rows, name=name, limit=limit, on_fail="warn")


def suite_file(config: Config, table: str) -> Path:
    """`add_suites` finds a table's suite by its own name or by its snake_case one."""
    return suites.path(config.folder, table if re.fullmatch(r"\w[\w .-]*", table) else snake_case(table))


def _data(args: Namespace, config: Config) -> tuple[dict[str, Any], list[str]]:
    """What to profile, by name, and a line for each table that cannot be read."""
    context, names = DataContext(), args.names
    if names and not (args.source or args.datasource) and any(Path(name).is_file() for name in names):
        return {Path(name).name.partition(".")[0] or name: name for name in names}, []
    saved = context.list_datasource_names()
    if args.datasource or (len(saved) == 1 and not (args.source or config.get(*places.CREDENTIALS))):
        source = context.get_datasource(args.datasource or saved[0])
        return {name: source.get_asset(name) for name in names or source.get_asset_names()}, []
    database = Database.of(places.credentials(args.source, config))
    readable, refused = survey.tables(database, args.schema or config.get(*SECTION, "schema"), names)
    return dict(readable), list(map(str, refused.values()))
