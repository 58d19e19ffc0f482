"""Virtual environments: for our wheel with its default dependencies, the peers, and DuckDB's scanners."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import CACHE, FOLDER

VARIABLES = {
    **{
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SOURCES__", "DESTINATION__", "DLT_", "PYTHON"))
    },
    "RUNTIME__DLTHUB_TELEMETRY": "false",
    "GX_ANALYTICS_ENABLED": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
}

_SHOW_VERSIONS = """
import importlib.metadata, sys
for name in sys.argv[1:]:
    __import__(name.replace("-", "_"))
print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in sys.argv[1:]))
"""


def ours() -> Path:
    """The interpreter of an environment that holds a wheel of the checkout as it is now."""
    python = _environment("ours")
    with tempfile.TemporaryDirectory() as folder:
        _run(python, "-m", "pip", "wheel", "-qq", "--no-deps", "--wheel-dir", folder, FOLDER.parent)
        [wheel] = Path(folder).glob("*.whl")
        _install(python, "--force-reinstall", "--no-deps", wheel)
        _install(python, wheel)
    return python


def peers() -> Path:
    python = _environment("peers")
    _install(python, "--requirement", FOLDER / "peers.txt")
    return python


@functools.cache
def scanner() -> Path:
    """The scanners are built for one version of DuckDB, which need not be the peers'."""
    python = _environment("scanner")
    extensions = (f"duckdb-extension-{kind}-scanner" for kind in ("postgres", "mysql", "sqlite"))
    _install(python, *(f"{package}==1.5.5" for package in ("duckdb", *extensions)))
    return python


def versions(python: Path, *packages: str) -> str:
    """Importing the packages also brings their files into the page cache, before anything is timed."""
    return _run(python, "-c", _SHOW_VERSIONS, *packages).strip()


def _environment(name: str) -> Path:
    folder = CACHE / name
    if not (folder / "bin" / "pip").exists():
        _run(sys.executable, "-m", "venv", "--clear", folder)
    return folder / "bin" / "python"


def _install(python: Path, *arguments: str | Path) -> None:
    _run(python, "-m", "pip", "install", "-qq", "--compile", *arguments)


def _run(*command: str | Path) -> str:
    # Not from the checkout, whose sql_source folder would hide the installed one.
    return subprocess.check_output(command, cwd=tempfile.gettempdir(), env=VARIABLES, text=True)
