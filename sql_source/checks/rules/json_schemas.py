"""Validate JSON against a schema as `jsonschema` does. The faster `jsonschema-rs` runs where both agree."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from sql_source.checks.rules.regexes import Search, compiled
from sql_source.core.errors import ConfigError, require

_DISPUTED_KEYWORDS = re.compile(r'"(patternProperties|multipleOf|content[A-Z]\w+|unevaluated\w+)"|draft-03')
_DISPUTED_VALUES = re.compile(r"NaN|Infinity|\d[eE]\+?\d{3,}\s*(?:[,\]}]|$)|\\u[dD]")

_HOLD_DATA = ("const", "enum", "default", "examples")
_HOLD_NAMES = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")
_IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")  # their schemas apply to the same value
_MOST_SUBSCHEMAS = 10_000  # that apply to one value


def meets(schema: dict[str, Any]) -> Callable[[str], bool]:
    """A test of whether a text is JSON that meets the schema."""
    jsonschema = require("jsonschema", "jsonschema", "A JSON Schema check")
    referencing = require("referencing", "jsonschema", "A JSON Schema check")
    dialect = jsonschema.validators.validator_for(schema)
    try:
        dialect.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ConfigError(f"json_schema is not a valid schema: {error.message}.") from None
    _refuse_endless_references(schema)
    patterns = _Patterns()

    def pattern(validator: Any, regex: str, value: Any, parent: Any) -> Iterator[Any]:
        if isinstance(value, str) and not patterns.search(regex, value):
            yield jsonschema.ValidationError("no match")

    own, by_pattern = _prepared(schema, patterns)
    exact = jsonschema.validators.extend(dialect, {"pattern": pattern})(own, registry=referencing.Registry())
    quick = _quick(schema, patterns) or exact

    def test(text: str) -> bool:
        try:
            value = json.loads(text)
            for properties in by_pattern:
                properties.expand(set(_property_names(value)))
            is_valid = bool((exact if _DISPUTED_VALUES.search(text) else quick).is_valid(value))
        except (ValueError, RecursionError):
            is_valid = False
        except referencing.exceptions.Unresolvable as error:
            raise ConfigError(f"The JSON Schema refers to {error.ref!r}, which is not in it.") from None
        if patterns.error:
            raise patterns.error
        return is_valid

    return test


class _Patterns:
    """Runs a schema's regexes under a time limit. It keeps the error, which a validator would swallow."""

    def __init__(self) -> None:
        self.error: ConfigError | None = None
        self._search = functools.cache(lambda regex: Search(compiled(regex)))

    def search(self, regex: str, text: str) -> bool:
        try:
            return not self.error and self._search(regex)(text)
        except ConfigError as error:
            self.error = error
            return False


class _PatternProperties(dict[str, Any]):
    """Several keywords give these regexes to `re`, so they are swapped for lists of the names that match."""

    def __init__(self, schemas: dict[str, Any], patterns: _Patterns) -> None:
        self._schemas, self._patterns = schemas, patterns
        self.expand(())

    def __missing__(self, regex: str) -> Any:
        return self._schemas[regex]  # for a $ref

    def expand(self, names: Collection[str]) -> None:
        self.clear()
        for number, (regex, schema) in enumerate(self._schemas.items()):
            found = sorted(re.escape(name) for name in names if self._patterns.search(regex, name))
            self[rf"(?#{number})\A(?:{'|'.join(found) if found else '(?!)'})\Z"] = schema


def _prepared(schema: dict[str, Any], patterns: _Patterns) -> tuple[Any, list[_PatternProperties]]:
    """A copy of the schema in which no regex reaches `re`, and its `patternProperties`."""
    own, by_pattern = json.loads(json.dumps(schema, default=float)), []
    for part in list(_subschemas(own)):
        if part.get("$schema") == schema.get("$schema"):
            part.pop("$schema", None)  # it would bring back the validator that lacks our `pattern`
        if isinstance(part.get("patternProperties"), dict):
            part["patternProperties"] = _PatternProperties(part["patternProperties"], patterns)
            by_pattern.append(part["patternProperties"])
    return own, by_pattern


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for part in schema:
            yield from _subschemas(part)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _HOLD_NAMES and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif keyword not in _HOLD_DATA:
                yield from _subschemas(value)


def _property_names(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _property_names(item)


def _refuse_endless_references(schema: dict[str, Any]) -> None:
    """A few lines of `$ref` can apply billions of schemas to one value, or go round in a circle."""
    sizes: dict[int, float] = {}

    def size(part: Any) -> float:
        if isinstance(part, list):
            return sum(map(size, part))
        if not isinstance(part, dict):
            return 0
        if id(part) not in sizes:
            sizes[id(part)] = float("inf")  # if it is met again from here, that is a circle
            applied = [_target(schema, part.get("$ref")), *map(part.get, _IN_PLACE)]
            sizes[id(part)] = 1 + size(applied)
        return sizes[id(part)]

    with suppress(RecursionError):
        if all(size(part) <= _MOST_SUBSCHEMAS for part in _subschemas(schema)):
            return
    raise ConfigError(
        f"json_schema applies over {_MOST_SUBSCHEMAS:,} schemas to one value, or its $ref goes round in a "
        "circle. Simplify its references."
    )


def _target(schema: Any, reference: Any) -> Any:
    """What a `$ref` such as "#/$defs/name" points to, or None for a reference of another kind."""
    if not (isinstance(reference, str) and re.match("#(/|$)", reference)):
        return None
    with suppress(LookupError, TypeError, ValueError):
        for step in unquote(reference).split("/")[1:]:
            schema = schema[
                int(step) if isinstance(schema, list) else step.replace("~1", "/").replace("~0", "~")
            ]
        return schema
    return None


def _quick(schema: dict[str, Any], patterns: _Patterns) -> Any:
    class Pattern:
        """The keyword `pattern` with Python's meaning."""

        def __init__(self, parent: Any, regex: str, path: Any) -> None:
            self._regex = regex

        def validate(self, value: Any) -> None:
            if isinstance(value, str) and not patterns.search(self._regex, value):
                raise ValueError("no match")

    with suppress(ImportError, ValueError, TypeError):
        import jsonschema_rs

        if not _DISPUTED_KEYWORDS.search(json.dumps(schema, allow_nan=False)):
            return jsonschema_rs.validator_for(
                schema, retriever=_refuse, validate_formats=False, keywords={"pattern": Pattern}
            )
    return None


def _refuse(address: str) -> Any:
    raise ValueError("a schema is never fetched")
