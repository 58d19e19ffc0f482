"""Imports point down only. Those inside functions and those for type checkers count too."""

from __future__ import annotations

import ast
import graphlib
from collections import Counter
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
    {"compat"},
    {"explore"},
    {"pipelines"},
    {"report", "staging"},
    {"destinations"},
    {"sources"},
    {"workspace"},
    {"checks", "demo"},
    {"core"},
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


def file_of(name):
    """The file that defines a module, or a name in one."""
    path = Path(*name.split("."))
    candidates = (
        path.with_suffix(".py"),
        path / "__init__.py",
        path.parent.with_suffix(".py"),
        path.parent / "__init__.py",
    )
    return next(str(file) for file in candidates if str(file) in MODULES)


def test_no_files_import_each_other_in_a_circle():
    graph = {
        module: {file_of(name) for name in imports(module) if name.split(".")[0] == "sql_source"} - {module}
        for module in MODULES
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_two_classes_share_a_name():
    trees = (ast.parse((ROOT / module).read_text(encoding="utf-8")) for module in MODULES)
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, times in names.items() if times > 1 and not name.startswith("_")] == []
