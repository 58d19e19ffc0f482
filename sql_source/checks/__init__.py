"""The check engine: expectations, suites of them, and the verdict on a table's rows."""

from sql_source.checks.declare import expectation_types
from sql_source.checks.expectations import Expectations, register_expectation
from sql_source.checks.judging.hooks import Hook
from sql_source.checks.judging.judge import Verdict, judge
from sql_source.checks.judging.needs import held_columns, other_columns
from sql_source.checks.judging.screen import Screen
from sql_source.checks.rules import Outcome, Rows, Whole
from sql_source.checks.subject import Subject, Tally
from sql_source.checks.suite import Suite

__all__ = [
    "Expectations",
    "Hook",
    "Outcome",
    "Rows",
    "Screen",
    "Subject",
    "Suite",
    "Tally",
    "Verdict",
    "Whole",
    "expectation_types",
    "held_columns",
    "judge",
    "other_columns",
    "register_expectation",
]
