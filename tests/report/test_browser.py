"""Data Docs as a reader meets them: opened from disk in a real browser."""

import shutil

import pyarrow as pa
import pytest

from sql_source.checks import Suite
from sql_source.core.config import Config
from sql_source.explore.data_docs import build_data_docs
from sql_source.explore.profile import profile
from sql_source.report import archive
from tests.report.runs import PRIVATE, failed, passed, quarantined, run, validation

MARKUP = '<b id="injected">x</b>'
QUIET = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET.split(), "--no-first-run"])


@pytest.fixture
def index():
    config = Config()
    archive.save_run(config, run(passed(), hours_ago=3.5))
    archive.save_run(config, run(passed("items"), failed(), quarantined("people_" * 12)))
    archive.save_validation(config, MARKUP, [(MARKUP, {"day": MARKUP}, validation(MARKUP, column=MARKUP))])
    archive.save_profile(
        config, profile(pa.table({"total": range(240), MARKUP: [MARKUP] * 240}), name="sales")
    )
    notes = f"**Bold** {MARKUP} ![logo](logo.png) [link](javascript:void(0))"
    Suite().expect_column_values_to_match_regex("id", MARKUP, meta={"notes": notes}).save(
        "expectations/ids.json"
    )
    return build_data_docs(config)


@pytest.fixture
def page(browser, index):
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.set_default_timeout(10_000)
        page.goto(index.as_uri())
        yield page


def test_the_index_leads_with_trouble_and_tells_each_tables_age(page):
    assert page.inner_text("h1") == "3 of 4 tables need attention"
    assert page.locator("#tables .pill").all_inner_texts() == ["Failed", "Failed", "Quarantined", "Passed"]
    page.get_by_label("Find a table").fill("ORD")
    row = page.locator("#tables tbody tr:visible")
    assert "3 hours ago" in row.inner_text()
    assert row.get_by_role("img", name="1 of the last 2 runs failed").is_visible()


def test_failed_only_works_by_keyboard(page):
    page.get_by_role("link", name="orders").press("Enter")
    page.wait_for_url("**/results/*")
    assert page.locator(".check:visible").count() == 6
    page.get_by_label("Find a table").focus()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Space")
    assert page.locator(".sentence:visible").all_inner_texts() == ["email must be one of ['a', 'b']."] * 2
    assert page.locator(".sample td:visible").all_inner_texts() == [PRIVATE] * 2
    assert not page.get_by_role("heading", name="items").is_visible()


def test_a_profile_draws_histograms_and_a_suite_shows_its_notes(page):
    page.get_by_role("link", name="sales").click()
    page.wait_for_selector(".histogram")
    assert [bar.bounding_box()["height"] > 50 for bar in page.locator(".histogram span").all()] == [True] * 24
    page.get_by_role("link", name="Data Docs").click()
    page.get_by_role("link", name="ids").click()
    assert page.inner_text(".notes strong") == "Bold"


def test_every_page_is_inert_self_contained_and_fits_a_phone(page, index):
    pages, requests, errors = sorted(index.parent.rglob("*.html")), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.set_viewport_size({"width": 360, "height": 700})
    cut_off = "e => e.filter(box => box.scrollWidth > box.clientWidth).length"
    for file in pages:
        page.goto(file.as_uri())
        assert page.locator("#injected, img, [href^=javascript]").count() == 0, file
        assert page.locator("html, .card").evaluate_all(cut_off) == 0, file
    assert (requests, errors) == ([file.as_uri() for file in pages], [])


def test_it_follows_dark_mode(page):
    def brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        return page.evaluate("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")

    assert brightness("dark") < 50 < 200 < brightness("light")
