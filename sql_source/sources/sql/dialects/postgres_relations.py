"""What PostgreSQL's catalogue says about a batch of relations: their kind, identity and descendants."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from sql_source.sources.sql.dialects import postgres_columns

_IN_SCHEMA = "coalesce(n.nspname = CAST(:schema AS text), pg_table_is_visible(c.oid))"
_PARTITIONS = f"""
    SELECT c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relispartition AND EXISTS (
        SELECT FROM pg_inherits i JOIN pg_class parent ON parent.oid = i.inhparent
        WHERE i.inhrelid = c.oid AND parent.relnamespace = c.relnamespace
    ) AND {_IN_SCHEMA}
"""
_PARTITIONS_UNDER = """
    SELECT n.nspname, c.relname
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace JOIN pg_inherits i ON i.inhrelid = c.oid
        JOIN pg_class parent ON parent.oid = i.inhparent JOIN pg_namespace pn ON pn.oid = parent.relnamespace
    WHERE c.relispartition AND pn.nspname = ANY (CAST(:schemas AS name[]))
"""
_EXTENSION_SCHEMAS = """
    SELECT nspname FROM pg_namespace n JOIN pg_depend d ON d.objid = n.oid
    WHERE d.classid = CAST('pg_namespace' AS regclass) AND d.deptype = 'e'
"""
# The tables that inherit from each, at any depth. One in another schema is given no name.
_DESCENDANTS = f"""
    WITH RECURSIVE family(parent, child) AS (
        SELECT c.relname, i.inhrelid
        FROM pg_inherits i JOIN pg_class c ON c.oid = i.inhparent
            JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.relkind = 'r' AND {_IN_SCHEMA}
        UNION SELECT parent, inhrelid FROM family JOIN pg_inherits ON inhparent = child
    )
    SELECT parent, CAST(child AS bigint), CASE WHEN {_IN_SCHEMA} THEN c.relname END
    FROM family JOIN pg_class c ON c.oid = child JOIN pg_namespace n ON n.oid = c.relnamespace
"""
# `family` is each relation with its partitions and children. `used` is every user-defined type in its
# columns, also inside arrays, domains and composite types. `facts` are what the identity is a digest of.
# Citus puts a trigger on each table whose rows are on other nodes. Before version 12, `relam` is 0.
_RELATIONS = f"""
    WITH RECURSIVE wanted AS (
        SELECT c.oid, c.relname, c.relkind, c.relnamespace, c.relpages
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.relname = ANY (CAST(:names AS name[])) AND {_IN_SCHEMA}
    ), family(root, member) AS (
        SELECT oid, oid FROM wanted
        UNION SELECT root, inhrelid FROM family JOIN pg_inherits ON inhparent = member
    ), columns AS (
        SELECT attrelid, attnum, atttypid FROM wanted JOIN pg_attribute ON attrelid = wanted.oid
        WHERE attnum > 0 AND NOT attisdropped
    ), used(root, type) AS (
        SELECT attrelid, atttypid FROM columns WHERE atttypid >= 16384
        UNION SELECT root, coalesce(a.atttypid, nullif(t.typbasetype, 0), t.typelem)
        FROM used JOIN pg_type t ON t.oid = used.type
            LEFT JOIN pg_attribute a ON a.attrelid = t.typrelid AND a.attnum > 0
    ), facts(root, fact) AS (
        SELECT root, concat('table ', member) FROM family
        UNION ALL SELECT attrelid, concat('column ', attnum, ' ', atttypid) FROM columns
        UNION ALL SELECT root, concat('label ', e.oid, ' ', enumlabel)
        FROM used JOIN pg_enum e ON enumtypid = used.type
        UNION ALL SELECT root, concat('field ', t.oid, ' ', attnum, ' ', atttypid)
        FROM used JOIN pg_type t ON t.oid = used.type JOIN pg_attribute ON attrelid = typrelid AND attnum > 0
        UNION ALL SELECT root, concat('expression ', member, ' ', adnum, ' ', adbin)
        FROM family JOIN pg_attrdef ON adrelid = member
            JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum
        WHERE {{is_generated}}
    ), digests AS (
        SELECT root, md5(string_agg(md5(fact), '' ORDER BY md5(fact))) AS digest FROM facts GROUP BY root
    ), storage AS (
        SELECT root, bool_and(
            c.relkind IN ('r', 'p') AND coalesce(am.amname, 'heap') = 'heap' AND c.oid NOT IN (
                SELECT tgrelid FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
                WHERE proname = 'citus_truncate_trigger'
            )
        ) AS is_heap
        FROM family JOIN pg_class c ON c.oid = member LEFT JOIN pg_am am ON am.oid = c.relam GROUP BY root
    )
    SELECT w.relname AS name, CAST(w.relkind AS text) AS kind,
        relpages * CAST(current_setting('block_size') AS bigint) AS bytes,
        {postgres_columns.DEFINITION.format("w.oid")} AS definition,
        concat_ws(' ', (SELECT oid FROM pg_database WHERE datname = current_database()), relnamespace, digest)
            AS identity,
        w.oid IN (SELECT indrelid FROM pg_index WHERE indisunique AND NOT indisvalid) AS has_invalid_index,
        is_heap AND has_table_privilege(w.oid, 'SELECT')
            AND version() !~* 'Redshift|CockroachDB|-YB-|Yugabyte|Greenplum|Cloudberry' AS has_row_versions
    FROM wanted w JOIN digests ON digests.root = w.oid JOIN storage ON storage.root = w.oid
"""


def describe(connection: sa.Connection, schema: str | None, names: list[str]) -> dict[str, sa.Row[Any]]:
    """Each relation's `kind`, `bytes`, `definition`, `identity` and other facts, in one statement."""
    has_generated_columns = (connection.dialect.server_version_info or ()) >= (12,)
    query = _RELATIONS.replace("{is_generated}", "attgenerated <> ''" if has_generated_columns else "false")
    return {row.name: row for row in connection.execute(sa.text(query), {"schema": schema, "names": names})}


def descendants(connection: sa.Connection, schema: str | None) -> dict[str, dict[int, str | None]]:
    """For each table that others inherit from, their names by oid. Partitions do not count."""
    found: dict[str, dict[int, str | None]] = {}
    for parent, oid, name in connection.execute(sa.text(_DESCENDANTS), {"schema": schema}):
        found.setdefault(parent, {})[oid] = name
    return found


def extension_schemas(connection: sa.Connection) -> set[str]:
    """The schemas that are part of an extension, such as the one for TimescaleDB's chunks."""
    return set(connection.scalars(sa.text(_EXTENSION_SCHEMAS)))


def partitions_under(connection: sa.Connection, schemas: list[str]) -> set[tuple[str, str]]:
    """The schema and name of each partition whose parent is in one of these schemas."""
    rows = connection.execute(sa.text(_PARTITIONS_UNDER), {"schemas": schemas})
    return {(schema, name) for schema, name in rows}


def partitions(connection: sa.Connection, schema: str | None) -> set[str]:
    """The names of the partitions whose parent is in the same schema."""
    return set(connection.scalars(sa.text(_PARTITIONS), {"schema": schema}))
