"""Every expectation, each written once as a method that builds its rule."""

from __future__ import annotations

import functools
import inspect
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from sql_source.checks.declare import Builder, expectation, expectation_types, not_in_gx
from sql_source.checks.expectations.aggregates import AggregateExpectations
from sql_source.checks.expectations.distributions import DistributionExpectations
from sql_source.checks.expectations.multicolumn import MulticolumnExpectations
from sql_source.checks.expectations.queries import QueryExpectations
from sql_source.checks.expectations.shape import ShapeExpectations
from sql_source.checks.expectations.text import TextExpectations
from sql_source.checks.expectations.values import ValueExpectations
from sql_source.checks.rules import Reads, Rule
from sql_source.core.errors import ConfigError, unknown
from sql_source.core.results import Expectation

T = TypeVar("T")


class Expectations(
    ValueExpectations,
    TextExpectations,
    MulticolumnExpectations,
    AggregateExpectations,
    DistributionExpectations,
    ShapeExpectations,
    QueryExpectations,
    Generic[T],
):
    """The `expect_*` methods. Each checks its arguments, and returns what `_expect` does."""

    def _expect(self, expectation: Expectation) -> T:
        raise NotImplementedError

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("expect_"):
                return object.__getattribute__(self, name)
            if name.lower() in expectation_types():  # GX 0.x has `..._A_to_be_greater_than_B`
                return getattr(self, name.lower())
            raise AttributeError(*unknown("expectation", name, expectation_types()).args)


def register_expectation(build: Builder) -> Builder:
    """Make a function that returns `Rows` or `Whole` a method of suites, resources and validators."""
    name = build.__name__
    if not name.startswith("expect_") or _is_built_in(name):
        raise ConfigError(f"{name} needs another name: one that starts with expect_, and is not built in.")

    @functools.wraps(build)
    def method(receiver: Any, /, **kwargs: Any) -> Rule:
        rule = build(**kwargs)
        return replace(rule, reads=rule.reads or Reads(anything=True))

    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__signature__ = inspect.Signature([first, *inspect.signature(build).parameters.values()])  # type: ignore[attr-defined]
    setattr(Expectations, name, expectation(not_in_gx(method)))
    return build


def _is_built_in(name: str) -> bool:
    return any(name in vars(group) for group in Expectations.__bases__)
