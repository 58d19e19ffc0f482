"""The server's log from the command line, from `init` to `drop`."""

TABLES = ("CREATE TABLE t (id int PRIMARY KEY, updated_at timestamp)", "CREATE TABLE keyless (v int)")
QUICK = ("--yes", "--no-profile", "--no-docs", "--name", "shop")
LEFT = "SELECT (SELECT count(*) FROM pg_replication_slots), (SELECT count(*) FROM pg_publication)"


def test_from_init_to_drop_on_postgres(cli, python, logging_postgres):
    db = logging_postgres
    db.run(*TABLES, "INSERT INTO t VALUES (1)")
    assert "the server's log" in cli("init", "--source", db.url, "--changes", "log", *QUICK).out
    found = cli("check").out
    assert "max_slot_wal_keep_size is unlimited" in found
    assert "1 table can be followed" in found
    assert db.rows(LEFT) == [(0, 0)]
    python("sql_database_pipeline.py")
    assert db.rows(LEFT) == [(1, 1)]
    assert "kept 0 MB of log for it, with no limit." in cli("pipeline", "shop", "status").out
    python("-m", "sql_source", "pipeline", "shop", "drop", "--yes")
    assert db.rows(LEFT) == [(0, 0)]


def test_check_names_all_that_postgres_lacks(cli, postgres):
    login = f"{postgres.engine.url.database}_reader"
    postgres.run(
        *TABLES, f"CREATE ROLE {login} LOGIN PASSWORD 'pw'", f"GRANT SELECT ON t, keyless TO {login}"
    )
    url = postgres.engine.url.set(username=login, password="pw").render_as_string(hide_password=False)
    cli("init", "--source", url, "--changes", "log", *QUICK)
    found = cli("check", code=2).out
    for remedy in (
        "SET wal_level = logical;",
        f"ALTER ROLE {login} REPLICATION;",
        "ADD TABLE ONLY public.t;",
    ):
        assert remedy in found


def test_a_database_with_no_log_is_refused(cli, shop):
    assert 'Use changes="scan"' in cli("init", "--source", shop.url, "--changes", "log", *QUICK, code=2).err
