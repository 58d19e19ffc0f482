"""What changes="log" promises on every server."""

import pytest
import sqlalchemy as sa

import sql_source
from tests.pipelines.copies import pipeline


@pytest.fixture(params=["logging_postgres", "logging_mysql"])
def db(request):
    return request.getfixturevalue(request.param)


def test_an_idle_run_sends_no_statement_for_each_table(db):
    def statements_of_an_idle_run(new_tables):
        for name in new_tables:
            db.run(f"CREATE TABLE {name} (id VARCHAR(9) PRIMARY KEY)", f"INSERT INTO {name} VALUES ('a')")
        pipeline().run(sql_source.sql_database(db.url, changes="log"))
        db.run("CREATE TABLE other (id INT)", "DROP TABLE other")  # the log is not empty
        statements = []

        def note(connection, cursor, statement, *_):
            statements.append(statement)

        sa.event.listen(sa.Engine, "before_cursor_execute", note)
        try:
            pipeline().run(sql_source.sql_database(db.url, changes="log"))
        finally:
            sa.event.remove(sa.Engine, "before_cursor_execute", note)
        assert not [text for text in statements if "FROM table_" in text]
        return len(statements)

    few = statements_of_an_idle_run(f"table_{number}" for number in range(4))
    # A few are for a wait on the server's flush. One for each table would be 20 more.
    assert 0 < statements_of_an_idle_run(f"table_{number}" for number in range(4, 24)) < few + 10
