import json
import re

import pytest

import sql_source as gx
from sql_source.checks import Suite
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError
from sql_source.explore.data_docs import build_data_docs
from sql_source.report import archive, html, site
from tests.report.runs import passed, run


def test_an_empty_project_gets_an_index_that_says_what_to_do(project):
    index = build_data_docs(Config())
    assert index == project / "uncommitted" / "data_docs" / "local_site" / "index.html"
    assert "Run a pipeline" in index.read_text(encoding="utf-8")


def test_a_load_names_the_keys_of_its_sample_rows(sqlite):
    sqlite.run('CREATE TABLE t ("orderId" INTEGER PRIMARY KEY, n INTEGER)')
    sqlite.insert("t", [{"orderId": 700 + n, "n": n} for n in range(-30, 5)])
    table = gx.sql_table(sqlite.url, "t").expect_column_values_to_be_between("n", 0, on_fail="quarantine")
    table.expect_column_values_to_be_between("orderId", 671, on_fail="warn")
    table.expect_column_values_to_not_be_null("n")
    table.add_check(lambda chunk, state: [n != 4 for n in chunk["n"].to_pylist()], on_fail="warn")

    negative, low, fine, hook = gx.pipeline("p").run(table).tables["t"].validation.results

    assert negative.result["partial_unexpected_index_list"] == [{"order_id": n} for n in range(670, 690)]
    assert "partial_unexpected_index_list" not in fine.result
    assert html.sample(low) == (["order_id"], {("670",): 1})
    assert html.sample(hook) == (["order_id"], {("704",): 1})
    (page,) = (build_data_docs(Config()).parent / "results").iterdir()
    assert "<td>670</td><td>-30</td>" in page.read_text(encoding="utf-8")


def test_every_page_is_linked_and_no_link_is_dead():
    config, table = Config(), passed("../a/b c")
    for hours in range(65):
        archive.save_run(config, run(table, hours_ago=hours * 7, name="x/../y"))
    Suite().save("expectations/shop/orders.json")
    folder = build_data_docs(config).parent
    pages = set(folder.rglob("*.html"))
    linked = {
        (page.parent / link).resolve()
        for page in pages
        for link in re.findall(r'href="([^"#?]+\.html)', page.read_text(encoding="utf-8"))
    }
    assert linked == pages


def test_suite_pages_follow_their_files(project):
    file = Suite().expect_column_values_to_not_be_null("id").save("expectations/orders.json")
    folder = build_data_docs(Config()).parent
    Suite().expect_column_values_to_be_unique("id", on_fail="warn").save(file)
    build_data_docs(Config())
    (page,) = folder.glob("suites/*")
    assert re.search(r"id must be unique\..*Warns", page.read_text(encoding="utf-8"))
    site.build(Config())
    assert page.exists()
    file.unlink()
    build_data_docs(Config())
    assert not page.exists()


def test_unreadable_files_are_named_and_left_out(project, caplog):
    config = Config()
    good, cut, newer = (archive.save_run(config, run(passed())) for _ in range(3))
    cut.write_text("{")
    newer.write_text(json.dumps({"version": 99}))
    Suite().save("expectations/bad.json").write_text("[]")
    folder = build_data_docs(config).parent
    assert [page.stem for page in folder.glob("results/*")] == [good.stem]
    assert all(text in caplog.text for text in (cut.stem, "a newer sql-source", "suite bad"))


def test_a_site_that_cannot_be_written_names_the_folder(project):
    (project / "uncommitted").write_text("a file is in the way")
    with pytest.raises(ConfigError, match=r"cannot be written to .*local_site"):
        site.build(Config())


@pytest.mark.parametrize(
    "notes", ["**a**", ["**a**"], {"format": "markdown", "content": "**a**"}, {"content": ["**a**"]}]
)
def test_notes_in_each_form_of_great_expectations(notes):
    assert html.notes({"notes": notes}) == "<p><strong>a</strong></p>\n"
