"""Build Data Docs with a page for each of the project's suites, whose sentences only the checks know."""

from __future__ import annotations

import logging
from pathlib import Path

from sql_source.core.config import Config
from sql_source.core.errors import ConfigError
from sql_source.explore import suites
from sql_source.report import site

log = logging.getLogger("sql_source")


def build_data_docs(config: Config) -> Path:
    """Bring the site up to date, and return its `index.html`."""
    pages = []
    for name in suites.names(config.folder):
        try:
            suite = suites.load(config.folder, name)
        except ConfigError as error:
            log.warning("Data Docs leave out the suite %s. %s", name, error)
            continue
        checks = [check.result(True, "", {}, "none") for check in suite.checks()]
        pages.append(site.SuitePage(name, suite.meta, checks))
    return site.build(config, pages)
