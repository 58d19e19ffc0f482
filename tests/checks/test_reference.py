"""docs/expectations.md is written from the code. To write it again: python -m tests.checks.test_reference"""

import inspect
from pathlib import Path

from sql_source.checks import Expectations, Rows
from sql_source.checks.declare import known_to_gx

PAGE = Path(__file__).parents[2] / "docs" / "expectations.md"
INTRODUCTION = """# Expectations

<!-- Generated from the code by `python -m tests.checks.test_reference`. -->

Each is a method of a resource, a `Suite` and a `Validator`, and also takes the
[standard arguments](checks.md#standard-arguments). One that *identifies rows* takes `mostly` and can
quarantine. Names, arguments and verdicts are those of Great Expectations, with
[a few differences](checks.md#differences-from-great-expectations).
"""


def entry(name, method):
    build = method.__wrapped__
    _, *arguments, _ = inspect.signature(build).parameters.values()
    shown = ", ".join(str(argument.replace(annotation=argument.empty)) for argument in arguments)
    notes = ["Identifies rows."] * (build.__annotations__["return"] == Rows.__name__)
    notes += ["Not in Great Expectations."] * (not known_to_gx(name))
    return f"### {name}\n\n`({shown})` {' '.join(notes)}".rstrip() + f"\n\n{inspect.getdoc(build)}\n"


def page():
    parts = [INTRODUCTION]
    for group in Expectations.__bases__:
        if methods := {name: method for name, method in vars(group).items() if "expect" in name}:
            parts += [f"## {group.__doc__}\n", *(entry(*item) for item in methods.items())]
    return "\n".join(parts)


def test_the_reference_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == page(), __doc__


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
