"""`@source` and `@resource`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from sql_source.compat.dlt import settings
from sql_source.compat.dlt.arguments import refusal, translated
from sql_source.compat.dlt.resources import DltResource, DltSource
from sql_source.compat.dlt.rows import Producer, RowsSource, as_items
from sql_source.core.errors import ConfigError
from sql_source.sources.hints import Incremental
from sql_source.sources.resource import Resource, Source


@translated(
    *("max_table_nesting", "nested_hints", "spec", "data_from", "standalone", "file_format", "references")
)
def resource(
    data: Any = None,
    name: str | None = None,
    table_name: str | None = None,
    *,
    write_disposition: Any = None,
    columns: Any = None,
    primary_key: Any = None,
    merge_key: Any = None,
    schema_contract: Any = None,
    table_format: str | None = None,
    incremental: Any = None,
    selected: bool = True,
    parallelized: bool = False,
    section: str | None = None,
) -> Any:
    """Make a resource of rows, of another resource, or of a function that yields rows or returns either.

    Rows are appended by default. The function's argument whose default is `incremental(...)` gets the cursor,
    with the mark as its `start_value`. The other arguments are those of `apply_hints`.
    """
    given = dict(locals())
    if data is None:
        return lambda function: resource(**given | {"data": function})
    if callable(name):
        raise refusal("name as a function", "Name each resource with with_name(...).")
    if isinstance(data, Resource):
        made = DltResource.of(data.with_name(name) if name else data)
    elif not (name := name or getattr(data, "__name__", None) or table_name):
        raise ConfigError('A resource of rows needs a name, as in resource(rows, name="orders").')
    elif inspect.isasyncgenfunction(data) or inspect.iscoroutinefunction(data) or inspect.isasyncgen(data):
        raise refusal("async resources", "Yield the rows from a plain function.")
    else:
        made = (
            FunctionResource(name, data, section)
            if callable(data)
            else DltResource.of(Resource(name, RowsSource(name, _rereadable(data))))
        )
    made.selected = selected
    hints = {
        key: given[key] for key in given.keys() - {"data", "name", "selected", "parallelized", "section"}
    }
    return (made.parallelize() if parallelized else made).apply_hints(**hints)


def _rereadable(data: Any) -> Producer:
    """An iterator's items are kept, since a table may have to be read twice."""
    items = functools.cache(lambda: list(as_items(data)) if isinstance(data, Iterator) else data)
    return lambda cursor: items()


class FunctionResource(DltResource):
    """A decorated function. Calling it gives a copy for those arguments, and a run calls it with none."""

    def __init__(self, name: str, function: Callable[..., Any], section: str | None) -> None:
        super().__init__(name, RowsSource(name, lambda cursor: function()))
        self.__wrapped__, self._section, self._columns = function, section, {}

    def __call__(self, *args: Any, **kwargs: Any) -> DltResource:
        function, made = self.__wrapped__, DltResource.of(self)
        call = settings.arguments(function, self.source.origin.table, self._section, args, kwargs)
        parameter = _cursor_parameter(call)
        if parameter:
            value, default = call.arguments[parameter], call.signature.parameters[parameter].default
            if not isinstance(value, Incremental | None):
                value = replace(default or Incremental(), initial_value=value)
            chosen = value if value is not default else made.hints.incremental or value
            made.hints, call.arguments[parameter] = replace(made.hints, incremental=chosen), chosen

        def produce(cursor: Incremental[Any] | None) -> Any:
            call.arguments.update({parameter: cursor} if parameter else {})
            return function(*call.args, **call.kwargs)

        if inspect.isgeneratorfunction(inspect.unwrap(function)):
            return made.with_rows(produce=produce)
        if isinstance(returned := produce(made.hints.incremental), Resource):
            return _returned_resource(made, returned)
        return made.with_rows(produce=_rereadable(returned))

    def __iter__(self) -> Iterator[Any]:
        return iter(self())

    def as_resource(self) -> DltResource:
        return self()

    def bind(self, *args: Any, **kwargs: Any) -> DltResource:
        """Become the resource that a call with these arguments gives."""
        vars(self).update(vars(self(*args, **kwargs)))
        self.__class__ = DltResource  # type: ignore[assignment]
        return self


def _returned_resource(outer: DltResource, inner: Resource) -> DltResource:
    """As in dlt, a returned resource keeps its own name and hints. The outer maps and checks are added."""
    made = DltResource.of(inner)
    made.hints = replace(inner.hints, steps=(*inner.hints.steps, *outer.hints.steps))
    made.suite.extend(outer.suite)
    made.hooks += outer.hooks
    return made


def _cursor_parameter(call: inspect.BoundArguments) -> str | None:
    for name, parameter in call.signature.parameters.items():
        values = call.arguments[name], parameter.default
        is_annotated = settings.type_name(parameter.annotation) in ("Incremental", "incremental")
        if is_annotated or any(isinstance(value, Incremental) for value in values):
            return name
    return None


@translated("max_table_nesting", "root_key", "schema", "spec")
def source(
    func: Callable[..., Any] | None = None,
    name: str | None = None,
    section: str | None = None,
    *,
    schema_contract: Any = None,
    parallelized: bool = False,
) -> Any:
    """Make a source of the resources and sources that a function returns or yields.

    An argument that a call leaves out is taken from the settings, under `sources.<section>.<name>`.
    """
    given = dict(locals())
    if func is None:
        return lambda function: source(**given | {"func": function})
    if inspect.isasyncgenfunction(func) or inspect.iscoroutinefunction(func):
        raise refusal("async sources", "Return the resources from a plain function.")
    own_name = name or func.__name__

    @functools.wraps(func)
    def make(*args: Any, **kwargs: Any) -> DltSource:
        call = settings.arguments(func, own_name, section, args, kwargs)
        token = settings.enclosing.set(settings.sections(func, own_name, section))
        try:
            made = DltSource(_resources(func(*call.args, **call.kwargs), own_name), name=own_name)
        finally:
            settings.enclosing.reset(token)
        return made.configured(schema_contract, parallelized)

    vars(make)["clone"] = vars(make)["with_args"] = lambda **changes: source(**given | changes)
    return make


def _resources(returned: Any, name: str) -> list[Resource]:
    if isinstance(returned, Source):
        return list(returned.resources.values())
    if isinstance(returned, Resource):
        return [returned]
    if inspect.isgeneratorfunction(returned):
        return [resource(returned)]
    if not isinstance(returned, Iterable) or isinstance(returned, str | dict):
        raise ConfigError(f"The source {name} must return or yield resources. Put rows under @resource.")
    return [each for item in returned for each in _resources(item, name)]
