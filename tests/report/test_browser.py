"""Data Docs as a reader meets them: opened from disk in a real browser."""

import shutil

import pyarrow as pa
import pytest

from sql_source.checks import Suite
from sql_source.core.config import Config
from sql_source.explore.data_docs import build_data_docs
from sql_source.explore.profile import profile
from sql_source.report import archive, site
from tests.report.runs import (
    PRIVATE,
    failed,
    failing,
    passed,
    quarantined,
    run,
    save_health,
    validation,
    waiting,
    well,
)

LONG = "customer_subscription_billing_adjustments_history_by_region_v2"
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
    save_health(well("items"), well(LONG), failing(detail=MARKUP), waiting("people_" * 12, MARKUP))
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
    assert page.inner_text("h1") == "3 of 5 tables need attention"
    assert page.locator("#tables .pill").all_inner_texts() == ["Failed", "Failed", "Warning", "OK", "OK"]
    page.get_by_label("Find a table").fill("ORD")
    row = page.locator("#tables tbody tr:visible")
    assert "3 hours ago" in row.inner_text()
    row.locator(".trend a").first.click()
    assert page.inner_text("section:target header").startswith("orders\nPassed")


def test_search_covers_the_page_and_says_when_nothing_matches(page):
    def found(text):
        page.get_by_label("Find a table").fill(text)
        return [item.locator("a").first.inner_text() for item in page.locator("[data-name]:visible").all()]

    assert (found("sales"), found("ids")) == (["sales"], ["ids"])
    assert not page.locator("#tables").is_visible()
    assert len(found("items")) == 3  # the table, its run and its suite
    assert found("shop ") != []
    assert not page.locator("#tables").is_visible()  # a pipeline's name is not its tables'
    assert found("<i>") == []
    assert page.get_by_role("status").inner_text() == "Nothing here matches “<i>”."


def test_filters_survive_a_reload_and_back(page):
    def names():
        return page.locator("#tables tr:visible > th > a").all_inner_texts()

    page.get_by_label("Problems only").check()
    page.keyboard.press("/")
    page.keyboard.type("er")
    assert names() == ["orders"]
    page.reload()
    assert names() == ["orders"]
    page.get_by_label("Find a table").press("Enter")
    page.wait_for_url("**/tables/*")
    assert "Next step: Run it again." in page.inner_text("#problems")
    page.go_back()
    assert (names(), page.get_by_label("Find a table").input_value()) == (["orders"], "er")


def test_a_tables_page_has_the_times_of_a_run_that_did_not_rewrite_it(page):
    save_health(well("items", hours_ago=5.5))
    site.build(Config())
    page.locator("#tables").get_by_role("link", name="items").click()
    page.wait_for_url("**/tables/*")
    assert ["5 hours ago" in time for time in page.locator("[data-latest]").all_inner_texts()] == [True] * 2


def test_an_old_run_is_found_by_its_date_on_a_phone(page):
    table = passed("items")
    runs = [run(table, hours_ago=24 * days) for days in range(1, 62)]
    for info in runs:
        archive.save_run(Config(), info)
    site.build(Config())
    day = f"{runs[45].started_at:%Y-%m-%d}"
    page.set_viewport_size({"width": 360, "height": 700})
    for label, text, address in [
        ("Find a table", "items", "**/tables/*"),
        ("Find a date", day, "**/tables/*/1.html"),
        ("Find a date", day, "**/results/*"),
    ]:
        page.get_by_label(label).fill(text)
        page.keyboard.press("Enter")
        page.wait_for_url(address)
    assert day in page.inner_text(".lead")


def test_names_stay_on_one_line_on_a_tablet(page):
    for width in (768, 1000):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.get_by_role("link", name=LONG).evaluate("name => name.getClientRects().length") == 1


def test_failed_only_works_by_keyboard(page):
    page.locator("#runs li", has_text="orders").get_by_role("link").first.press("Enter")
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
    page.get_by_text("Rows in each bar").click()
    assert page.locator(".top li").first.inner_text().split() == ["from", "0", "10"]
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
    assert (set(requests), errors) == ({file.as_uri() for file in [*pages, index.with_name("times.js")]}, [])


def test_it_follows_dark_mode(page):
    def brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        return page.evaluate("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")

    assert brightness("dark") < 50 < 200 < brightness("light")
