"""Expectations that run the user's own queries, or compare tables."""

from __future__ import annotations

import re
from typing import Any

from sql_source.checks.declare import Options, Unpack, expectation
from sql_source.checks.rules import Outcome, Reads, Whole, within
from sql_source.checks.rules.conditions import refuse_excess_sql, with_loaded_names
from sql_source.checks.rules.fields import show, unpadded
from sql_source.checks.rules.table import Table, records
from sql_source.core import duck

_LISTED = 200  # rows in a result
_PLACEHOLDER = re.compile(r"'(?:[^']|'')*'|\{([^\W\d]\w*)\}")  # texts are matched only to be passed over


class QueryExpectations:
    """Queries and other tables"""

    @expectation
    def unexpected_rows_expectation(self, unexpected_rows_query: str, **_: Unpack[Options]) -> Whole:
        """A SELECT in DuckDB's SQL returns no rows. `{batch}` is this table, and `{name}` another."""
        refuse_excess_sql("The query", unexpected_rows_query)

        def decide(t: Table) -> Outcome:
            found = t.scratch.keep(
                _filled(t, unexpected_rows_query, alone=not _tables(unexpected_rows_query))
            )
            count, rows = _count(t, found), _rows(t, found)
            finding = f"It returned {count:,}." + (f" First: {show(list(rows[0].values()))}." if rows else "")
            return Outcome(not count, finding, {"observed_value": count} | _details(t, unexpected_rows=rows))

        sentence = f"The query {show(' '.join(unexpected_rows_query.split()))} must return no rows"
        return Whole(
            sentence, decide, tables=_tables(unexpected_rows_query), volatile=True, reads=Reads(columns="any")
        )

    @expectation
    def expect_query_results_to_match_comparison(
        self, base_query: str, comparison_data_source_name: str, comparison_query: str, **_: Unpack[Options]
    ) -> Whole:
        """Two queries return the same rows, in any order. `mostly` is the share that must match.

        `base_query` is in DuckDB's SQL, with `{batch}` for this table and `{name}` for another. So is
        `comparison_query` if the data source is "destination"; otherwise it runs on the source of that name.
        """
        for query in (base_query, comparison_query):
            refuse_excess_sql("The query", query)
        here = comparison_data_source_name == "destination"

        def decide(t: Table) -> Outcome:
            base = t.scratch.keep(_filled(t, base_query))
            if here:
                other = t.scratch.keep(_filled(t, comparison_query))
            else:
                other = t.scratch.keep(t.target.lookups.query(comparison_data_source_name, comparison_query))
            extra = t.scratch.keep(f"FROM {base} EXCEPT ALL FROM {other}")
            lacking = t.scratch.keep(f"FROM {other} EXCEPT ALL FROM {base}")
            total, differ = max(_count(t, base), _count(t, other)), max(_count(t, extra), _count(t, lacking))
            result = {
                "unexpected_count": differ,
                "unexpected_percent": differ / total * 100 if total else 0.0,
            }
            result |= _details(t, missing_rows=_rows(t, lacking), unexpected_rows=_rows(t, extra))
            return Outcome(within(t.mostly, total, differ), f"{differ:,} of {total:,} rows differ.", result)

        sentence = f"The query {show(' '.join(base_query.split()))} must match its comparison"
        tables = _tables(f"{base_query} {comparison_query * here}")
        return Whole(sentence, decide, tables=tables, volatile=True, reads=Reads(columns="any"))

    @expectation
    def expect_table_row_count_to_equal_other_table(
        self, other_table_name: str, **_: Unpack[Options]
    ) -> Whole:
        """The table has as many rows as another, which loads first."""

        def decide(t: Table, own: int) -> Outcome:
            other = _count(t, t.target.table(other_table_name))
            result = {"observed_value": {"self": own, "other": other}}
            return Outcome(own == other, f"It is {own:,}, against {other:,}.", result)

        sentence = f"The row count must equal that of {other_table_name}"
        reads = Reads(other_columns={other_table_name: []})
        return Whole(sentence, decide, lambda t: ["count(*)"], [other_table_name], volatile=True, reads=reads)


def _tables(query: str) -> list[str]:
    return [name for name in _PLACEHOLDER.findall(query) if name not in ("", "batch")]


def _filled(table: Table, query: str, alone: bool = False) -> str:
    """The query with its placeholders filled in. It is put in brackets, so that it can only be a SELECT.

    Only a table that is read `alone` loses its padding, since it must still match other tables as stored.
    """
    batch = unpadded(table.sql, table.target.schema.columns) if alone else table.sql

    def relation(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0]
        return batch if found[1] == "batch" else table.target.table(found[1])

    query = with_loaded_names(query.strip().rstrip(";"), table.target.schema)
    return f"FROM ({_PLACEHOLDER.sub(relation, query)}\n)"


def _count(table: Table, relation: str) -> int:
    return duck.count(table.target.db, relation)


def _rows(table: Table, relation: str) -> list[dict[str, Any]]:
    db = table.target.db
    return records(db, db.sql(f"FROM {relation}").columns, f"FROM {relation} ORDER BY ALL LIMIT {_LISTED}")


def _details(table: Table, **rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {"details": rows} if table.result_format == "COMPLETE" else {}
