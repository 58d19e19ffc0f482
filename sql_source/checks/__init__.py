"""The check engine: expectations, suites of them, and the verdict on a table's rows."""

from sql_source.checks.check import Check
from sql_source.checks.declare import expectation_types
from sql_source.checks.expectations import Expectations, register_expectation
from sql_source.checks.rules import Outcome, Rows, Whole, within
from sql_source.checks.suite import Suite
from sql_source.checks.target import LoadContext, Lookups, NewRows, Presentation, Target
from sql_source.checks.validation.evaluator import ChunkEvaluator
from sql_source.checks.validation.hooks import Hook
from sql_source.checks.validation.memory import Memory
from sql_source.checks.validation.projection import columns_read, existing_columns, other_columns
from sql_source.checks.validation.standing import count_unexpected
from sql_source.checks.validation.validate import Verdict, validate

__all__ = [
    "Check",
    "ChunkEvaluator",
    "Expectations",
    "Hook",
    "LoadContext",
    "Lookups",
    "Memory",
    "NewRows",
    "Outcome",
    "Presentation",
    "Rows",
    "Suite",
    "Target",
    "Verdict",
    "Whole",
    "columns_read",
    "count_unexpected",
    "existing_columns",
    "expectation_types",
    "other_columns",
    "register_expectation",
    "validate",
    "within",
]
