"""Read the `gx/` folder of a project that Great Expectations 1.x made. Nothing is ever written there."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from sql_source.checks import Suite
from sql_source.checks.limits import refuse_excess
from sql_source.compat.gx.data_sources import Definition, asset_definition, source_definition
from sql_source.compat.gx.errors import left_out
from sql_source.compat.gx.expectations import as_built_in
from sql_source.core.errors import ConfigError

D = TypeVar("D")

FOLDER_NAMES = ("gx", "great_expectations")
_SETTINGS = "great_expectations.yml"
_DATE_PARTS = {
    "partition_on_year": ["year"],
    "partition_on_year_and_month": ["year", "month"],
    "partition_on_year_and_month_and_day": ["year", "month", "day"],
}


@dataclass(frozen=True)
class _Section(Generic[D]):
    names: Callable[[], list[str]]
    read: Callable[[str], D]


@dataclass(frozen=True)
class GxFolder:
    path: Path

    @classmethod
    def among(cls, candidates: list[Path]) -> GxFolder | None:
        return next((cls(path) for path in candidates if (path / _SETTINGS).is_file()), None)

    @classmethod
    def nearest(cls, project: Path) -> GxFolder | None:
        """At GX_HOME, in the project, or in the working directory or one of the three above it."""
        home = [Path(os.environ["GX_HOME"]).expanduser()] if os.environ.get("GX_HOME") else []
        places = [project, Path.cwd(), *Path.cwd().parents[:3]]
        return cls.among(home + [place / name for place in places for name in FOLDER_NAMES])

    @functools.cached_property
    def variables(self) -> dict[str, Any]:
        """The values for `${name}`."""
        name = self._settings.get("config_variables_file_path")
        return _yaml(self.path / name) if name and (self.path / name).is_file() else {}

    @property
    def data_sources(self) -> _Section[Definition]:
        return _Section(lambda: list(self._settings.get("fluent_datasources") or {}), self._data_source)

    @property
    def suites(self) -> _Section[Suite]:
        return self._files("expectations", "expectations", _suite)

    @property
    def validation_definitions(self) -> _Section[Definition]:
        return self._files("validation_definition", "validation_definitions", _validation_definition)

    @property
    def checkpoints(self) -> _Section[Definition]:
        return self._files("checkpoint", "checkpoints", _checkpoint)

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        return _yaml(self.path / _SETTINGS)

    def _files(self, store: str, usual: str, translate: Callable[[str, Any], D]) -> _Section[D]:
        def files() -> dict[str, Path]:
            with _reading(self.path / _SETTINGS):
                key = self._settings.get(f"{store}_store_name", f"{store}_store")
                backend = self._settings.get("stores", {}).get(key, {}).get("store_backend", {})
                folder = self.path / backend.get("base_directory", usual)
            # A dot in a name makes a folder.
            found = folder.rglob("*.json")
            return {".".join(file.relative_to(folder).with_suffix("").parts): file for file in found}

        def read(name: str) -> D:
            with _reading(file := files()[name]):
                return translate(name, json.loads(file.read_bytes()))

        return _Section(lambda: list(files()), read)

    def _data_source(self, name: str) -> Definition:
        with _reading(self.path / _SETTINGS):
            settings = _without(self._settings["fluent_datasources"][name], "id", "name")
            type_, assets = settings.pop("type"), settings.pop("assets", None) or {}
            source = source_definition(type_, settings)
            return source | {"gx_assets": {key: _asset(source, asset) for key, asset in assets.items()}}


def _asset(source: Definition, saved: dict[str, Any]) -> Definition:
    settings = _without(saved, "id", "name", "type", "batch_definitions")
    defined = (saved.get("batch_definitions") or {}).items()
    partitioners = {name: _partitioner(each.get("partitioner") or {}) for name, each in defined}
    return asset_definition(source, saved["type"], settings) | {"batch_definitions": partitioners}


def _partitioner(saved: dict[str, Any]) -> Definition:
    order = {"sort_ascending": saved.get("sort_ascending", True)}
    if "regex" in saved:
        return order | {"regex": saved["regex"], "date_parts": saved.get("param_names", [])}
    if not saved:
        return {"date_parts": []}
    if (method := saved.get("method_name")) not in _DATE_PARTS:
        raise left_out(f"The partitioner {method}", "Use a query asset, or context.add_sql and a splitter.")
    return order | {"column": saved["column_name"], "date_parts": _DATE_PARTS[method]}


def _suite(name: str, saved: dict[str, Any]) -> Suite:
    return Suite.load(saved | {"name": name, "expectations": list(map(as_built_in, saved["expectations"]))})


def _validation_definition(name: str, saved: dict[str, Any]) -> Definition:
    data = {part: saved["data"][part]["name"] for part in ("asset", "batch_definition")}
    return {"data_source": saved["data"]["datasource"]["name"], **data, "suite": saved["suite"]["name"]}


def _checkpoint(name: str, saved: dict[str, Any]) -> Definition:
    return {
        "validations": [each["name"] for each in saved["validation_definitions"]],
        "result_format": saved.get("result_format", "SUMMARY"),
        "actions": {str(place): action for place, action in enumerate(saved.get("actions", []), 1)},
    }


def _without(settings: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def _yaml(file: Path) -> dict[str, Any]:
    """An error gives the line number but never its text, which may be a secret."""
    import yaml

    with _reading(file):
        try:
            found = yaml.safe_load(file.read_bytes())
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            raise ConfigError(
                f"{file} is not valid YAML{f' at line {mark.line + 1}' if mark else ''}."
            ) from None
        refuse_excess(str(file), found)
        return dict(found or {})


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}. Check its permissions.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ConfigError(
            f"{file} is not as Great Expectations 1.x writes it. Mend it, or define its objects in Python."
        ) from None
