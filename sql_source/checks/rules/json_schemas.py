"""Judge JSON by a schema as `jsonschema` does. `jsonschema-rs` is faster, and does it where both agree."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sql_source.core.errors import ConfigError, require

_DISPUTED_KEYWORDS = re.compile(r'"(patternProperties|multipleOf|content[A-Z]\w+|unevaluated\w+)"|draft-03')
_DISPUTED_VALUES = re.compile(r"NaN|Infinity|\d[eE]\+?\d{3,}\s*(?:[,\]}]|$)|\\u[dD]")


def meets(schema: dict[str, Any]) -> Callable[[str], bool]:
    """A test of whether a text is JSON that meets the schema."""
    jsonschema = require("jsonschema", "jsonschema", "A JSON Schema check")
    referencing = require("referencing", "jsonschema", "A JSON Schema check")
    dialect = jsonschema.validators.validator_for(schema)
    try:
        dialect.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ConfigError(f"json_schema is not a valid schema: {error.message}.") from None
    exact = dialect(schema, registry=referencing.Registry())
    quick = _quick(schema) or exact

    def test(text: str) -> bool:
        try:
            return bool((exact if _DISPUTED_VALUES.search(text) else quick).is_valid(json.loads(text)))
        except (ValueError, RecursionError):
            return False
        except referencing.exceptions.Unresolvable as error:
            raise ConfigError(f"The JSON Schema refers to {error.ref!r}, which is not in it.") from None

    return test


def _quick(schema: dict[str, Any]) -> Any:
    with suppress(ImportError, ValueError, TypeError):
        import jsonschema_rs

        if not _DISPUTED_KEYWORDS.search(json.dumps(schema, allow_nan=False)):
            return jsonschema_rs.validator_for(
                schema, retriever=_refuse, validate_formats=False, keywords={"pattern": _Pattern}
            )
    return None


def _refuse(address: str) -> Any:
    raise ValueError("a schema is never fetched")


class _Pattern:
    """The keyword `pattern` with Python's meaning."""

    def __init__(self, parent: Any, regex: str, path: Any) -> None:
        self._search = re.compile(regex).search

    def validate(self, value: Any) -> None:
        if isinstance(value, str) and not self._search(value):
            raise ValueError("no match")
