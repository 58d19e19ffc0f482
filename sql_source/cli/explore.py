"""`sql-source profile`, `checkpoint run` and `docs`."""

from __future__ import annotations

import re
import webbrowser
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sql_source.cli import places, survey
from sql_source.cli.as_loaded import ProjectLoads
from sql_source.cli.result import CHECK_FAILED, SUCCESS, CommandResult
from sql_source.core.config import Config
from sql_source.core.errors import SqlSourceError
from sql_source.core.naming import snake_case
from sql_source.explore import profile as profiler
from sql_source.explore import suites
from sql_source.explore.assets.base import Batch
from sql_source.explore.context import DataContext
from sql_source.explore.datasources import FileDatasource
from sql_source.report import archive
from sql_source.sources.resource import Resource
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.schemas import Schemas


def profile(args: Namespace) -> CommandResult:
    config = Config()
    data, notes = _data(args, config)
    has_warnings, found = bool(notes), []
    for name, job in profiled(data, args.limit or None):
        each = job.result()
        if not archive.shows_samples(config):
            each = replace(each, columns={name: c.without_values() for name, c in each.columns.items()})
        found.append(each)
        archive.save_profile(config, each)
        if args.save and (file := suite_file(config, name)).exists():
            notes.append(f"Kept {file} as it is. Delete it to save a new proposal.")
        elif args.save:
            notes.append(f"Wrote {each.suite.save(file)}")
    notes.append("To see histograms and the proposed checks, run: sql-source docs")
    facts = {"profiles": [each.to_json_dict() for each in found] if args.json else [], "notes": notes}
    return CommandResult("\n\n".join([*map(str, found), "\n".join(notes)]), facts, SUCCESS, has_warnings)


def checkpoint(args: Namespace) -> CommandResult:
    result = DataContext().run_checkpoint(args.name)
    results = [each for validation in result.list_validation_results() for each in validation.results]
    stops = any(not each.success and each.expectation_config.on_fail == "fail" for each in results)
    return CommandResult(
        str(result), result.to_json_dict(), CHECK_FAILED if stops else SUCCESS, not result.success
    )


def docs(args: Namespace) -> CommandResult:
    address = DataContext().build_data_docs()["local_site"]
    if args.open:
        webbrowser.open(address)
    return CommandResult(f"Data Docs: {address}", {"index": address})


def profiled(data: Mapping[str, Any], limit: int | None) -> Iterator[tuple[str, Future[profiler.Profile]]]:
    """Profile each table. The proposed checks only warn, until someone who knows the data promotes them."""
    # A second thread works while the first waits for DuckDB or the source. But a user's map may not be
    # thread-safe, and two whole tables may not fit in memory.
    has_maps = any(isinstance(rows, Resource) and rows.hints.steps for rows in data.values())
    pool = ThreadPoolExecutor(1 if has_maps or not limit else 2)
    try:
        yield from [
            (name, pool.submit(profiler.profile, rows, name=name, limit=limit, on_fail="warn"))
            for name, rows in data.items()
        ]
    finally:
        pool.shutdown(cancel_futures=True)


def suite_file(config: Config, table: str) -> Path:
    """The file for a table's suite. `add_suites` finds it by the table's name, or by that in snake_case."""
    return suites.path(config.folder, table if re.fullmatch(r"\w[\w .-]*", table) else snake_case(table))


def _data(args: Namespace, config: Config) -> tuple[dict[str, Any], list[str]]:
    """What to profile, by name, and a line for each table that cannot be read."""
    context, names = DataContext(), args.names
    if names and not (args.source or args.datasource) and any(Path(name).is_file() for name in names):
        return _files(names, context, config), []
    saved = context.list_datasource_names()
    if args.datasource or (len(saved) == 1 and not (args.source or config.get(*places.CREDENTIALS))):
        source = context.get_datasource(args.datasource or saved[0])
        assets = {name: source.get_asset(name) for name in names or source.get_asset_names()}
        return ProjectLoads(config).as_loaded(assets), []
    database, loads = Database.of(places.credentials(args.source, config)), ProjectLoads(config)
    schemas = Schemas(database, places.schema(args.schema, config) or loads.schemas(database))
    readable, refused = survey.tables(schemas, names)
    return loads.as_loaded(readable), list(map(str, refused.values()))


def _files(paths: Sequence[str], context: DataContext, config: Config) -> dict[str, Any]:
    """A file goes through the maps and columns of any asset that it is loaded in."""
    by_name = {Path(path).name.partition(".")[0] or path: path for path in paths}
    found = [
        {name: batch}
        for batch in _local_batches(context)
        for name, path in by_name.items()
        if Path(path).resolve() == Path(batch.rows.files[0].path).resolve()
    ]
    if not found:
        return by_name
    loads = ProjectLoads(config)
    loaded = (each for batch in found for each in loads.as_loaded(batch).items())
    return by_name | {name: rows for name, rows in loaded if isinstance(rows, Resource)}


def _local_batches(context: DataContext) -> Iterator[Batch]:
    for name in context.list_datasource_names():
        with suppress(SqlSourceError):  # one that cannot be listed holds none of the files
            source = context.get_datasource(name)
            for asset in source.assets() if isinstance(source, FileDatasource) else ():
                yield from () if asset.folder.on_s3 else asset.batches()
