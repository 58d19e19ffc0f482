"""Build Data Docs with a page for each of the project's suites, whose sentences only the checks know."""

from __future__ import annotations

import logging
from pathlib import Path

from sql_source.checks import Suite
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError
from sql_source.report import site

log = logging.getLogger("sql_source")


def build_data_docs(config: Config) -> Path:
    """Bring the site up to date, and return its `index.html`."""
    folder, suites = config.folder / "expectations", []
    for file in sorted(folder.rglob("*.json")):
        try:
            suite = Suite.load(file)
        except ConfigError as error:
            log.warning("Data Docs leave out %s. %s", file.name, error)
            continue
        checks = [check.result(True, "", {}, "none") for check in suite.checks()]
        name = file.relative_to(folder).with_suffix("").as_posix()
        suites.append(site.SuitePage(name, suite.meta, checks))
    return site.build(config, suites)
