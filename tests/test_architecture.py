"""Imports point down only. Those inside functions and those for type checkers count too."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MODULES = sorted(str(file.relative_to(ROOT)) for file in (ROOT / "sql_source").rglob("*.py"))

# From the top down. A part may import the layers below its own, and never a part beside it.
LAYERS = [
    {"__main__"},
    {"cli", "airflow"},
    {"__init__"},
    {"destinations", "sources"},
    {"explore"},
    {"flow"},
    {"report", "stores"},
    {"extract", "checks", "load"},
    {"core", "demo"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
PEERS = {"dlt", "great_expectations", "pandera"}


def imports(module: str) -> Iterator[str]:
    """The full name of everything that a module imports."""
    package = ".".join(Path(module).parent.parts)
    for node in ast.walk(ast.parse((ROOT / module).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def parts_imported(module: str) -> Iterator[str]:
    for name in imports(module):
        package, part, *_ = [*name.split("."), "__init__"]
        if package == "sql_source":
            yield part if part in DEPTH else "__init__"


@pytest.mark.parametrize("module", MODULES)
def test_imports_point_down(module):
    part = Path(module).parts[1].removesuffix(".py")
    assert part in DEPTH, f"Give {part} a place in LAYERS."
    allowed = {part}.union(*LAYERS[DEPTH[part] + 1 :])
    if part == "report":  # it reads results, and knows nothing of how they were made
        allowed = {"report", "core"}
    assert set(parts_imported(module)) <= allowed


def test_the_tools_we_are_compared_with_are_never_imported():
    used = [(module, name) for module in MODULES for name in imports(module) if name.split(".")[0] in PEERS]
    assert used == []
