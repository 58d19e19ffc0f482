"""Great Expectations' module paths, as views of `api.py`. `compat/imports.py` serves them."""

from __future__ import annotations

from importlib import import_module
from typing import Any

# Each package with its modules. Any of them gives any name, since programs take one name from many places.
_PACKAGES = {
    "checkpoint": "actions checkpoint",
    "core": "batch batch_definition expectation_configuration expectation_suite "
    "expectation_validation_result result_format run_identifier validation_definition",
    "data_context": "data_context types",
    "data_context.data_context": "abstract_data_context context_factory "
    "ephemeral_data_context file_data_context",
    "data_context.types": "base resource_identifiers",
    "datasource": "fluent",
    "datasource.fluent": "interfaces pandas_datasource sql_datasource",
    "exceptions": "exceptions resource_freshness",
    "expectations": "core expectation expectation_configuration metadata_types row_conditions",
    "validator": "validator",
}
_MODULES = {*_PACKAGES, *(f"{path}.{name}" for path, names in _PACKAGES.items() for name in names.split())}
_OWN_RULE = "Write the rule with sql_source.register_expectation."
_LEFT_OUT = {
    "execution_engine": f"Checks run in DuckDB. {_OWN_RULE}",
    "expectations.metrics": _OWN_RULE,
    "metrics": "An expectation's result has its observed_value, and sql_source.profile(data) has many more.",
    "render": "context.build_data_docs() renders suites and results.",
}


def is_module(path: str) -> bool:
    """It also has a module for each expectation."""
    is_expectation = path.startswith(("expectations.core.expect_", "expectations.core.unexpected_"))
    return path in _MODULES or (is_expectation and path.count(".") == 2)


def refuse_module(path: str) -> None:
    if path in _LEFT_OUT:
        message = f"The module {path} of Great Expectations is not supported. {_LEFT_OUT[path]}"
        raise ModuleNotFoundError(message, name=f"sql_source.{path}")


def names(path: str) -> list[str]:
    if path in ("expectations", "expectations.core"):
        return list(import_module(".expectations", __package__).class_names())
    return [name for name in vars(import_module(".api", __package__)) if name[:1].isupper()]


def find(path: str, name: str) -> Any:
    if not (name[:1].isupper() or name == "get_context"):
        return None
    api = import_module(".api", __package__)
    if name.startswith("Expect") and path.startswith("expectations"):
        return getattr(api, name)  # its error names the nearest
    return getattr(api, name, None)
