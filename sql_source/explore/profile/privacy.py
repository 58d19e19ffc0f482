"""Tell, by a column's name and the look of its values, whether they might point to a person."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

EMAIL = r"^[^@\s]+@[^@\s]+\.[^@\s]+$"

# No value of a column with one of these words in its name enters a suite, nor any figure made from them.
_PERSONAL = re.compile(
    r"name|e?mail|phone|mobile|address|street|passw|passport|secret|token|birth|login|postal|postcode|iban|person"
    r"|\b(user|ssn|sin|dob|tel|fax|zip|city|town|ip|mac|pin|card|account|key|hash|lat|lon|lng|latitude"
    r"|longitude|by|to|from|owner|author|assignee|manager|agent|rep|clerk|doctor|patient|customer|client"
    r"|employee|staff|member|contact|sender|recipient|first|last|handle|note|comment|diagnosis)s?\b"
)
# Unless the name ends in one of these, as `account_type` does.
_CATEGORY = re.compile(
    r"(status|type|kind|category|class|group|segment|tier|level|priority|method|mode|channel|plan|role|stage"
    r"|state|country|region|currency|unit|flag|rating|grade|gender|sex|brand|colou?r|department)"
    r"( code| cd)?( \d+)?$"
)
_IDENTIFIER = re.compile(r"(\b(id|no|nr|num|number|code|ref|seq|sequence|sku|npi|zip)|key|[ug]uid)( \d+)?$")
_TRACEABLE = re.compile(r"@|://|(\d\W?){5}|[0-9a-fA-F]{12}|\d+(\.\d+){3}|.{41}|\n")
_PROPER_NAME = re.compile(r"[^\W\da-z][^\W\dA-Z]|[a-z]\.[a-z]")  # Ana, ana.li, or a script with no capitals


def words(name: str) -> str:
    """`customerID` and `Customer_Id` both give `customer id`."""
    return " ".join(re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def names_a_category(name: str) -> bool:
    return bool(_CATEGORY.search(words(name)))


def names_an_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.search(words(name))) and not names_a_category(name)


def is_personal(name: str) -> bool:
    return bool(_PERSONAL.search(words(name))) and not names_a_category(name)


def look_personal(name: str, values: Iterable[Any]) -> bool:
    """Whether any of the values looks like an address, a long number, a token, free text or a name."""
    texts = [str(value) for value in values]
    if any(map(_TRACEABLE.search, texts)):
        return True
    return not names_a_category(name) and any(map(_PROPER_NAME.search, texts))
