"""Each resource's table in the destination, and the order in which they load."""

from __future__ import annotations

import graphlib
from collections import Counter
from collections.abc import Mapping, Sequence

from sql_source.core import naming
from sql_source.core.errors import ConfigError
from sql_source.destinations.state import TableState
from sql_source.sources.resource import Resource
from sql_source.staging import quarantine


def table_names(
    resources: Sequence[Resource], states: Mapping[str, TableState], spell: naming.Convention
) -> dict[str, Resource]:
    """A table keeps the name that it was first given. Of two that would share one, the later gets another."""
    chosen: dict[int, str] = {}
    for place, resource in enumerate(resources):
        if resource.hints.table_name:
            chosen[place] = _allowed(spell(resource.hints.table_name))
    taken = {name.lower() for name in (*states, *chosen.values())}
    addresses = {resource.source.origin.address for resource in resources}
    loaded: dict[tuple[str, ...], dict[str, str]] = {}
    for table, state in states.items():
        if not state.is_named_by_hand:
            loaded.setdefault(state.origin[1:], {})[state.origin.address] = table
    schemas: dict[str, set[str]] = {}
    for schema, table in loaded:
        schemas.setdefault(table, set()).add(schema)

    def claim(place: int) -> tuple[bool, str, str]:
        """A name that needs no change has first claim to itself."""
        _, schema, table = resources[place].source.origin
        return spell(table) != table, schema, table

    for place in sorted(set(range(len(resources))) - chosen.keys(), key=claim):
        address, schema, table = resources[place].source.origin
        prefix = resources[place].hints.schema_prefix
        plain = _allowed(f"{spell(prefix)}__{spell(table)}" if prefix else spell(table))
        qualified = f"{spell(schema)}__{plain}" if schema and not prefix else plain
        earlier = loaded.get((schema, table), {})
        if name := earlier.get(address) or next((n for a, n in earlier.items() if a not in addresses), None):
            chosen[place] = name  # from another address, it is refused unless the source has moved
        elif plain in states and states[plain].origin == (address, schema, table):
            chosen[place] = plain
        else:
            has_namesake = plain.lower() in taken and any(other != schema for other in schemas.get(table, ()))
            chosen[place] = naming.unused(qualified if has_namesake else plain, taken)
        schemas.setdefault(table, set()).add(schema)
        taken.add(chosen[place].lower())
    tables: dict[str, Resource] = {}
    times = Counter(name.lower() for name in chosen.values())
    for place, resource in enumerate(resources):
        if times[chosen[place].lower()] > 1:
            raise ConfigError(
                f"Two resources would load into {chosen[place]}. Rename one with .with_name(...)."
            )
        tables[chosen[place]] = resource
    return tables


def in_load_order(tables: Mapping[str, Resource], spell: naming.Convention) -> Mapping[str, Resource]:
    """A table that another's checks refer to goes first."""
    by_lower_case = {name.lower(): name for name in tables}
    parents = {
        name: [
            by_lower_case[other]
            for other in sorted(referred_to(resource, spell) & by_lower_case.keys() - {name.lower()})
        ]
        for name, resource in tables.items()
    }
    if not any(parents.values()):
        return tables
    try:
        return {name: tables[name] for name in graphlib.TopologicalSorter(parents).static_order()}
    except graphlib.CycleError:
        return tables


def referred_to(resource: Resource, spell: naming.Convention) -> set[str]:
    """The tables that its checks refer to, in lower case, by their names in the source and here."""
    return {spelling.lower() for name in resource.suite.tables() for spelling in (name, spell(name))}


def _allowed(name: str) -> str:
    """Keep clear of the names of our own tables."""
    name = f"source{name}" if name.lower().startswith("_sql_source_") else name
    return f"{name}_table" if name.lower().endswith(quarantine.SUFFIX) else name
