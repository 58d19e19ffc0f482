"""Find the pipeline that a program is about to run, so that a failure before `run` is recorded too."""

from __future__ import annotations

import sys
from contextlib import suppress
from pathlib import Path

from sql_source.core.attempt import supervisor
from sql_source.core.change_set import Origin
from sql_source.core.config import Config, running_script, variable
from sql_source.core.errors import ConfigError, SqlSourceError
from sql_source.destinations import registry, state
from sql_source.destinations.store import Destination
from sql_source.pipelines import last_run
from sql_source.pipelines.pipeline import Pipeline, activity
from sql_source.pipelines.watch import script_watch


def begin() -> None:
    """A new attempt starts, in a process that may have made others."""
    activity.addresses.clear()
    script_watch.begin()


def succeed() -> None:
    script_watch.end()


def fail(error: BaseException) -> None:
    """Record an error that ended a script. One from within a run is recorded already."""
    with suppress(SqlSourceError):  # such as broken settings, which the error itself will be about
        for pipeline in _about_to_run(Config()) if error is not activity.error else ():
            pipeline.record_failure(error)
        script_watch.end(error)


def fail_stuck(stop: KeyboardInterrupt) -> None:
    """The script cannot be stopped, and its process is about to exit. It may hold the destination."""
    with suppress(SqlSourceError):
        if pipeline := _latest(Config()):
            pipeline.record_failure(stop, is_local=True)


def source_failed(error: Exception, address: str) -> None:
    """A plain script's source could not connect. Someone who is exploring has attempted no load."""
    script_watch.has_failed = True
    if supervisor.get() or hasattr(sys, "ps1") or "ipykernel" in sys.modules:
        return
    with suppress(SqlSourceError):
        config = Config()
        latest = _latest(config)
        is_next_round = latest and address in activity.addresses.get(
            (config.folder, latest.pipeline_name), ()
        )
        for pipeline in [latest] if latest and is_next_round else _about_to_run(config):
            pipeline.record_failure(error)


def was_loaded(origin: Origin) -> bool:
    """Tell a table that has left its source from a name that is mistyped."""
    config = Config()
    notes = filter(None, (last_run.read(config, name) for name in last_run.names(config)))
    if any(note.has_loaded(origin) for note in notes):
        return True
    with suppress(SqlSourceError):  # a fresh folder has no notes
        if pipeline := _latest(config):
            with pipeline.open() as store:
                return any(
                    saved.origin == origin for saved in state.read(store, pipeline.pipeline_name).values()
                )
    return False


def as_last_run(
    config: Config,
    name: str,
    last: last_run.LastRun,
    destination: str | Destination | None = None,
    dataset: str | None = None,
) -> Pipeline:
    """The pipeline of a last-run note. The arguments win over the note."""
    where = destination or _last_destination(config, name, last)
    return Pipeline(name, where, dataset or last.dataset_name, config.folder / last.pipelines_dir)


def _latest(config: Config) -> Pipeline | None:
    latest = activity.latest
    return latest if latest and latest.config.folder == config.folder else None


def _about_to_run(config: Config) -> list[Pipeline]:
    """The pipeline that was made last. A script that makes its source first is known by its earlier runs."""
    latest, script = _latest(config), running_script()
    if latest and (config.folder, latest.pipeline_name) not in activity.addresses:
        return [latest]
    made_by, found = {"script": script and config.portable(script)}, []
    for name in last_run.names(config) if script else ():
        last = last_run.read(config, name)
        if last and last.made_by(made_by) and (config.folder, name) not in activity.addresses:
            found.append(_without_script(config, name, last))
    activity.latest = latest  # making those pipelines has moved it
    return found


def _without_script(config: Config, name: str, last: last_run.LastRun) -> Pipeline:
    """The pipeline of a note. If only its script has the credentials, it can record only on this machine."""
    try:
        return as_last_run(config, name, last)
    except ConfigError:
        return as_last_run(config, name, last, last.destination or "sqlalchemy")


def _last_destination(config: Config, name: str, last: last_run.LastRun) -> str | Destination:
    """The last run's destination. The note has a file's path, but a server's secret is in the settings."""
    kind, place = last.destination, last.location
    if kind and (place.startswith("./") or Path(place).is_absolute()):
        return registry.BY_NAME["sqlite" if kind == "sqlalchemy" else kind](config.folder / place)
    if kind == "filesystem":
        return registry.BY_NAME[kind](place)
    if kind and config.get("destination", kind, "credentials"):
        return kind
    setting = f", or set {variable(('destination', kind, 'credentials'))}" if kind else ""
    raise ConfigError(
        f"Pipeline {name} loads into {place}, and no credentials are kept. Give --destination{setting}."
    )
