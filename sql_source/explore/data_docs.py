"""Build Data Docs, with a page for each of the project's suites."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from sql_source.checks import Suite
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError
from sql_source.explore import suites
from sql_source.report import site

log = logging.getLogger("sql_source")


def build_data_docs(
    config: Config, names: Iterable[str] | None = None, load: Callable[[str], Suite] | None = None
) -> Path:
    """Bring the site up to date, and return its `index.html`. By default its suites are the project's."""
    pages = []
    for name in suites.names(config.folder) if names is None else names:
        try:
            suite = load(name) if load else suites.load(config.folder, name)
        except ConfigError as error:
            log.warning("Data Docs leave out the suite %s. %s", name, error)
            continue
        checks = [check.result(True, "", {}, "none") for check in suite.checks()]
        pages.append(site.SuitePage(name, suite.meta, checks))
    return site.build(config, pages)
