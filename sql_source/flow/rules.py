"""What stands between a source's rows and their table, by name. The state keeps the names of the last run."""

from __future__ import annotations

from collections import Counter

from sql_source.flow.resource import Resource
from sql_source.load.state import TableState


def of(resource: Resource) -> list[str]:
    checks = [f"{each.type}({', '.join(map(str, each.columns))})" for each in resource.suite.expectations]
    checks += [hook.name for hook in resource.hooks]
    return [*resource.feed.rules, *resource.hints.rules, *(f"the check {name}" for name in checks)]


def lacking(resource: Resource, saved: TableState) -> str | None:
    """Why the resource may not mend the table, if rows would go in unmasked or unchecked."""
    missing = list(Counter(saved.rules) - Counter(of(resource)))
    if saved.is_mapped and not resource.hints.is_mapped:
        missing.append("a map")
    if not missing:
        return None
    return (
        f"The table was loaded with {missing[0]}, which its source now lacks. Put that back. "
        "If you removed it on purpose, run the pipeline once, and then this again."
    )
