"""dbt and Dagster have an environment of their own. scripts/test-dbt-dagster names it in TOOLS_VENV."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path

import pytest

from sql_source import demo
from tests.databases import Database
from tests.test_docs import BLOCK, ROOT

PROGRAMS = Path(os.environ.get("TOOLS_VENV", "")).resolve() / "bin"


@pytest.fixture(autouse=True)
def without_telemetry(monkeypatch):
    if "TOOLS_VENV" not in os.environ:
        pytest.skip("Run these with scripts/test-dbt-dagster")
    monkeypatch.setenv("DO_NOT_TRACK", "1")
    monkeypatch.setenv("DBT_SEND_ANONYMOUS_USAGE_STATS", "false")
    monkeypatch.setenv("DAGSTER_DISABLE_TELEMETRY", "1")


@pytest.fixture
def run():
    """Run one of that environment's programs, or any by its full path, and return its output."""

    def run(program, *arguments, folder=None, succeeds=True):
        done = subprocess.run(
            [PROGRAMS / program, *arguments], cwd=folder, capture_output=True, text=True, timeout=300
        )
        assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def write_files_of(project):
    """Write each block of a page whose first line is a comment with a file's name."""

    def write(page):
        for block in BLOCK.finditer((ROOT / "docs" / page).read_text(encoding="utf-8")):
            if name := re.match(r"(?:#|--) (\S+\.\w+)\n", block["code"]):
                (project / name[1]).parent.mkdir(exist_ok=True)
                (project / name[1]).write_text(block["code"], encoding="utf-8")

    return write


@pytest.fixture
def shop(monkeypatch):

    monkeypatch.setenv("SOURCES__SQL_DATABASE__CREDENTIALS", url := demo.shop("shop.db"))
    return Database("sqlite", url)
