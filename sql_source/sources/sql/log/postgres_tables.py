"""What PostgreSQL's catalogue says of the tables to follow: how to publish each, and whether that is safe."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from sql_source.sources.sql.log.base import LoggedTable

# A row for each table and each of its partitions. `facts` change with all that can alter rows, or hide their
# changes, and that logs no key: a rewrite, a column's definition, attaching a partition, the publication.
_FAMILIES = """
    WITH RECURSIVE family(place, member, depth, attached) AS (
        SELECT place, CAST(to_regclass(concat(quote_ident(schema) || '.', quote_ident(name))) AS oid), 0, ''
        FROM unnest(CAST(:schemas AS text[]), CAST(:names AS text[])) WITH ORDINALITY t(schema, name, place)
        UNION ALL SELECT place, inhrelid, depth + 1, CAST(i.xmin AS text)
        FROM family JOIN pg_inherits i ON inhparent = member JOIN pg_class c ON c.oid = inhrelid
        WHERE c.relispartition
    )
    SELECT place, CAST(c.oid AS bigint) AS oid, format('%I.%I', nspname, relname) AS name,
        CAST(relkind AS text) AS kind, relpersistence = 'p' AS is_logged,
        CAST(relreplident AS text) AS identity_kind, pg_has_role(relowner, 'USAGE') AS is_ours,
        r.oid IS NOT NULL AS is_published,
        coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL AS is_published_in_part,
        columns.*, concat_ws(' ', c.oid, relfilenode, attached, r.oid, p.oid, p.xmin, versions) AS facts
    FROM family JOIN pg_class c ON c.oid = member JOIN pg_namespace n ON n.oid = relnamespace
        LEFT JOIN pg_publication p ON pubname = :publication
        LEFT JOIN pg_publication_rel r ON prpubid = p.oid AND prrelid = c.oid
        LEFT JOIN pg_index i ON indrelid = c.oid AND indimmediate AND indisvalid
            AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END,
        LATERAL (
            SELECT string_agg(concat(attnum, '@', a.xmin), ',' ORDER BY attnum) AS versions,
                array_agg(CAST(attname AS text)) FILTER (
                    WHERE relreplident = 'f' OR attnum = ANY ((CAST(indkey AS int2[]))[0:indnkeyatts - 1])
                ) AS identity,
                array_agg(CAST(attname AS text)) FILTER (WHERE attgenerated <> '') AS generated,
                jsonb_object_agg(attname, format_type(atttypid, atttypmod)) AS types
            FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
        ) columns
    ORDER BY place, depth, c.oid
"""
_NO_UNPUBLISHED_IDENTITY = 180_000  # from this version, a generated column in the identity fails an UPDATE


@dataclass(frozen=True)
class Family:
    """A table, and then its partitions at any depth."""

    table: LoggedTable
    members: list[sa.Row[Any]]

    @property
    def leaves(self) -> list[sa.Row[Any]]:
        """The relations that hold rows. The log names these."""
        return [member for member in self.members if member.kind != "p"]

    @property
    def types(self) -> dict[str, str]:
        """The server's name for each column's type."""
        return dict(self.members[0].types)

    @property
    def has_index_on_key(self) -> bool:
        key = set(self.table.key)
        return all(leaf.identity_kind != "f" and set(leaf.identity or ()) == key for leaf in self.leaves)

    @property
    def to_publish(self) -> list[sa.Row[Any]]:
        """A parent publishes its future partitions too, which is safe only if they inherit a primary key."""
        root = self.members[0]
        return [root] if root.identity_kind == "d" and root.identity else self.leaves

    @property
    def unpublished(self) -> list[sa.Row[Any]]:
        return [member for member in self.to_publish if not member.is_published]

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr([member.facts for member in self.members]).encode()).hexdigest()[:16]

    def obstacle(self, server_version: int) -> str | None:
        """Why its changes cannot be taken from the log, or not without harm to those who write to it."""
        key = set(self.table.key)
        for member in self.members:
            if member.is_published_in_part:
                return (
                    f"{member.name} is published with a row filter or a column list, so changes would be "
                    "missed. Publish the whole table."
                )
        for leaf in self.leaves:
            identity, generated = set(leaf.identity or ()), set(leaf.generated or ())
            if leaf.kind != "r" or not leaf.is_logged:
                return f'{leaf.name} is not a logged table, so the log lacks its rows. Set changes="scan".'
            if key & generated:
                return f'The key of {leaf.name} is generated, so the log lacks it. Set changes="scan".'
            if not key <= identity:
                return (
                    f"The replica identity of {leaf.name} lacks its key ({', '.join(self.table.key)}), so "
                    "the log cannot name a deleted row. Give it that primary key, not deferrable, with "
                    f"REPLICA IDENTITY DEFAULT. Or run: ALTER TABLE {leaf.name} REPLICA IDENTITY FULL;"
                )
            if identity & generated and server_version >= _NO_UNPUBLISHED_IDENTITY:
                return (
                    f"The replica identity of {leaf.name} has a generated column, so publishing it would "
                    'fail each UPDATE. Use a primary key as the identity, or set changes="scan".'
                )
        return None

    def endangers_writers(self, server_version: int) -> bool:
        """Whether the server refuses UPDATE and DELETE on it for as long as it is published."""
        return any(
            not leaf.identity
            or (server_version >= _NO_UNPUBLISHED_IDENTITY and {*leaf.identity} & {*(leaf.generated or ())})
            for leaf in self.leaves
        )


def describe(
    connection: sa.Connection, tables: Sequence[LoggedTable], publication: str
) -> dict[LoggedTable, Family]:
    """One statement for all. A table that is gone is left out."""
    facts = {
        "schemas": [table.schema for table in tables],
        "names": [table.name for table in tables],
        "publication": publication,
    }
    found: dict[LoggedTable, Family] = {}
    for row in connection.execute(sa.text(_FAMILIES), facts):
        table = tables[row.place - 1]
        found.setdefault(table, Family(table, [])).members.append(row)
    return found
