"""Inspect a user's pipeline script through its syntax tree, and import its `source()`."""

from __future__ import annotations

import ast
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from sql_source.core.errors import ConfigError

SCRIPT = "sql_database_pipeline.py"  # the one that `init` writes


def pipeline_names(script: Path) -> list[str]:
    """The name that the script first gives to `pipeline(...)`. The demo's has a second, for a real source."""
    for call in _calls(_salvaged(script), "pipeline"):
        for name in call.args[:1]:
            choices = [name.body, name.orelse] if isinstance(name, ast.IfExp) else [name]
            if names := [
                c.value for c in choices if isinstance(c, ast.Constant) and isinstance(c.value, str)
            ]:
                return names
    return []


def reads_database(script: Path) -> bool:
    return bool(_calls(_salvaged(script), "sql_database"))


def can_import(script: Path) -> bool:
    """Whether the script has a `source()` with no parameters, and will not start a load when imported."""
    tree = _salvaged(script)
    is_guarded = any(
        isinstance(each, ast.If) and ast.unparse(each.test).startswith("__name__ ==") for each in tree.body
    )
    has_source = any(not ast.unparse(function.args) for function in _source_functions(tree))
    return has_source and (is_guarded or not _calls(tree, "run"))


def import_source(script: Path) -> Any:
    """What the script's `source()` returns. A script with none is not run, since running it may load."""
    try:
        tree = ast.parse(script.read_bytes(), script.name)
    except OSError as error:
        raise ConfigError(f"{script} cannot be read: {error.strerror}. Name one with --script.") from None
    except SyntaxError as error:
        raise ConfigError(f"{script} is not valid Python at line {error.lineno}: {error.msg}.") from None
    if not _source_functions(tree):
        raise ConfigError(
            f"{script} needs a function source() that returns its tables, with their maps and checks. "
            'Add one, and run the pipeline only under `if __name__ == "__main__":`.'
        )
    sys.path.insert(0, str(script.parent))
    try:
        return runpy.run_path(str(script))["source"]()
    finally:
        sys.path.remove(str(script.parent))


def _salvaged(script: Path) -> ast.Module:
    """The script's syntax tree. If it has a syntax error, a tree of the lines that parse on their own.

    A script that is being edited thus still protects its pipeline's name and the columns that it masks.
    """
    content = script.read_bytes() if script.is_file() else b""
    with suppress(SyntaxError, ValueError):
        return ast.parse(content)
    statements: list[ast.stmt] = []
    for line in map(bytes.strip, content.splitlines()):
        for body in (b"", b"\n pass"):  # a `def` or an `if` needs one
            with suppress(SyntaxError, ValueError):
                statements += ast.parse(line + body).body
                break
    return ast.Module(statements, [])


def _source_functions(tree: ast.Module) -> list[ast.FunctionDef]:
    return [each for each in tree.body if isinstance(each, ast.FunctionDef) and each.name == "source"]


def _calls(tree: ast.Module, name: str) -> list[ast.Call]:
    """The calls of a function or method with this name, in the order of their lines."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    named = [call for call in calls if getattr(call.func, "attr", getattr(call.func, "id", None)) == name]
    return sorted(named, key=lambda call: call.lineno)
