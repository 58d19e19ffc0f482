"""What users have built on a PostgreSQL table's columns.

The server will not change the type of a column that a view, a policy, a rule or a trigger names. So those
are dropped and created again in the load's transaction, and nobody sees the table without them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from sql_source.destinations.sql.server import run

_ON_COLUMNS = """
    SELECT classid, objid FROM pg_depend JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
    WHERE refclassid = 'pg_class'::regclass AND refobjid = CAST(:table AS regclass)
        AND attname = ANY(:columns)
"""
# A column's default and its NOT NULL are part of it.
_DESCRIBED = f"""
    SELECT DISTINCT pg_describe_object(classid, objid, 0) FROM ({_ON_COLUMNS}) d
    WHERE classid IN ('pg_class'::regclass, 'pg_statistic_ext'::regclass)
        OR classid = 'pg_constraint'::regclass
            AND objid IN (SELECT oid FROM pg_constraint WHERE contype != 'n')
    ORDER BY 1
"""
# Each view comes after those that it reads. A materialized view holds rows, so it is left to refuse.
_VIEWS = f"""
    WITH RECURSIVE views (oid, path) AS (
        SELECT ev_class, ARRAY[ev_class] FROM ({_ON_COLUMNS}) d
        JOIN pg_rewrite r ON classid = 'pg_rewrite'::regclass AND r.oid = objid AND ev_type = '1'
        UNION
        SELECT ev_class, path || ev_class FROM views v
        JOIN pg_depend ON refclassid = 'pg_class'::regclass AND refobjid = v.oid
        JOIN pg_rewrite r ON classid = 'pg_rewrite'::regclass AND r.oid = objid AND ev_type = '1'
        WHERE ev_class != ALL(path)
    )
    SELECT oid::regclass::text FROM views JOIN pg_class USING (oid) WHERE relkind = 'v'
    GROUP BY oid ORDER BY max(cardinality(path))
"""
_ROLE = "CASE {0} WHEN 0 THEN 'PUBLIC' ELSE {0}::regrole::text END".format
_VIEW = """
    SELECT format('CREATE VIEW %s %s AS %s', oid::regclass,
            'WITH (' || array_to_string(reloptions, ', ') || ')', pg_get_viewdef(oid)),
        format('ALTER VIEW %s OWNER TO %s', oid::regclass, relowner::regrole)
    FROM pg_class WHERE oid = CAST(:view AS regclass)
"""
_VIEW_DETAILS = f"""
    WITH v AS (SELECT *, oid::regclass AS name FROM pg_class WHERE oid = CAST(:view AS regclass))
    SELECT format('GRANT %s %s ON %s TO %s %s', privilege_type, columns, name, {_ROLE("grantee")},
        CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
    FROM v, LATERAL (
        SELECT '', coalesce(relacl, acldefault('r', relowner))
        UNION ALL SELECT format('(%I)', attname), attacl FROM pg_attribute WHERE attrelid = v.oid
    ) rights (columns, acl), aclexplode(acl)
    UNION ALL
    SELECT format('COMMENT ON %s IS %L',
        coalesce('COLUMN ' || name || '.' || quote_ident(attname), 'VIEW ' || name), description)
    FROM v JOIN pg_description ON classoid = 'pg_class'::regclass AND objoid = v.oid
    LEFT JOIN pg_attribute ON attrelid = v.oid AND attnum = objsubid
    UNION ALL
    SELECT format('ALTER VIEW %s ALTER %I SET DEFAULT %s', name, attname, pg_get_expr(adbin, adrelid))
    FROM v JOIN pg_attrdef ON adrelid = v.oid JOIN pg_attribute ON attrelid = v.oid AND attnum = adnum
    UNION ALL
    SELECT format('SECURITY LABEL FOR %I ON %s %s IS %L', provider, objtype, objname, label)
    FROM v JOIN pg_seclabels ON classoid = 'pg_class'::regclass AND objoid = v.oid
"""
# Default privileges may give a new view rights that the old one did not have.
_REVOKE = f"""
    SELECT DISTINCT format('REVOKE ALL ON %s FROM %s', oid::regclass, {_ROLE("grantee")})
    FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) WHERE oid = CAST(:view AS regclass)
"""
_ENABLE = """
    ' ALTER TABLE ' || {0}::regclass
    || CASE {1} WHEN 'D' THEN ' DISABLE' WHEN 'R' THEN ' ENABLE REPLICA' WHEN 'A' THEN ' ENABLE ALWAYS' END
""".format
# The policies, triggers and rules that name the columns or the views: name, definition and quoted comment.
_RULES = f"""
    WITH d AS (
        {_ON_COLUMNS} UNION SELECT classid, objid FROM pg_depend
        WHERE refclassid = 'pg_class'::regclass AND refobjid = ANY(CAST(CAST(:views AS text[]) AS regclass[]))
    )
    SELECT format('POLICY %I ON %s', polname, polrelid::regclass),
        format('CREATE POLICY %I ON %s AS %s FOR %s TO %s %s %s', polname, polrelid::regclass,
            CASE WHEN polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,
            CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE'
                WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,
            (SELECT string_agg({_ROLE("role")}, ', ') FROM unnest(polroles) role),
            'USING (' || pg_get_expr(polqual, polrelid) || ')',
            'WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')'),
        quote_literal(obj_description(oid, 'pg_policy'))
    FROM pg_policy JOIN d ON classid = tableoid AND objid = oid
    UNION ALL
    SELECT format('TRIGGER %I ON %s', tgname, tgrelid::regclass),
        concat(pg_get_triggerdef(oid), ';',
            {_ENABLE("tgrelid", "tgenabled")} || ' TRIGGER ' || quote_ident(tgname)),
        quote_literal(obj_description(oid, 'pg_trigger'))
    FROM pg_trigger JOIN d ON classid = tableoid AND objid = oid WHERE NOT tgisinternal
    UNION ALL
    SELECT format('RULE %I ON %s', rulename, ev_class::regclass),
        concat(pg_get_ruledef(oid), {_ENABLE("ev_class", "ev_enabled")} || ' RULE ' || quote_ident(rulename)),
        quote_literal(obj_description(oid, 'pg_rewrite'))
    FROM pg_rewrite JOIN d ON classid = tableoid AND objid = oid WHERE ev_type != '1'
"""


def of_column(connection: sa.Connection, table: str, column: str) -> list[str]:
    """The indexes, constraints and statistics that DROP COLUMN would take along. Anything else stops it."""
    return list(connection.scalars(sa.text(_DESCRIBED), {"table": table, "columns": [column]}))


@contextmanager
def recreated(connection: sa.Connection, table: str, columns: Sequence[str]) -> Iterator[None]:
    """Drop what keeps these columns from changing type, and create it again when the block ends."""

    def ask(query: str, **values: Any) -> Sequence[Any]:
        return connection.execute(sa.text(query), {"table": table, "columns": list(columns), **values}).all()

    run(connection, f"LOCK TABLE {table}")
    names = [name for (name,) in ask(_VIEWS)]
    views = [(name, *ask(_VIEW, view=name), ask(_VIEW_DETAILS, view=name)) for name in names]
    rules = ask(_RULES, views=names)
    for name, _, _ in rules:
        run(connection, f"DROP {name}")
    if names:
        run(connection, f"DROP VIEW {', '.join(names)}")
    yield
    for name, creation, details in views:
        run(connection, "; ".join(creation))
        run(connection, "; ".join(statement for (statement,) in (*ask(_REVOKE, view=name), *details)))
    for name, definition, comment in rules:
        run(connection, definition)
        if comment:
            run(connection, f"COMMENT ON {name} IS {comment}")
