"""The report in headless Chromium."""

import pytest

from tests.explore.samples import AWKWARD
from tests.support.cli import run


@pytest.fixture(scope="module")
def report(flawed, tmp_path_factory):
    run("report", flawed.url, "-o", path := tmp_path_factory.mktemp("page") / "report.html")
    return path.as_uri()


@pytest.fixture
def page(browser, report):
    """Every test also checks that the page logs no complaint and asks for nothing but itself."""
    context = browser.new_context(offline=True)
    page, trouble = context.new_page(), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("request", lambda request: request.url.startswith((report, "data:")) or trouble.append(request.url))
    page.goto(report)
    yield page
    context.close()
    assert not trouble


def listed(page):
    return page.locator("#clips tbody tr:visible .id bdi").all_text_contents()


def test_the_page_shows_streams_charts_and_a_thumbnail_for_each_clip(page, flawed):
    assert page.locator("#streams tbody th").all_text_contents() == list(flawed.streams)
    charts = set(page.locator("figcaption b").all_text_contents())
    assert {"duration, seconds", "resolution", "frame rate", 'sync "c"', "meta_duration", "split"} <= charts
    assert page.locator("#clips img").evaluate_all("all => all.map(img => img.naturalHeight)") == [96] * len(flawed)
    sizes = page.locator("figure", has_text="resolution").locator("span:visible").all_text_contents()
    assert sizes[-4:] == ["24×16", "24", "16×16", "3"]


def test_numbers_sort_as_numbers_with_blanks_last(page, flawed):
    ranked = flawed.table().dropna(subset="order").sort_values("order")["id"].str[:10].tolist()
    header = page.get_by_role("button", name="order")
    for expected in (ranked, ranked[::-1]):
        header.click()
        assert [name[:10] for name in listed(page)] == [*expected, "unscored"]


def test_search_needs_every_word_and_an_outlier_leads_to_its_row(page):
    page.fill("#search", "TAKE clip-1 s0")
    assert listed(page) == ["clip-10", "clip-12", "clip-14", "clip-16", "clip-18"]
    assert page.inner_text("#matches") == "5 of 27"
    page.locator("article", has_text="Silent").get_by_role("button").click()
    assert page.locator("tr.chosen:visible .id bdi").all_text_contents() == ["silent"]


def test_ids_captions_and_column_names_stay_text(page):
    page.fill("#search", "take <img 漢字")
    [shown] = listed(page)
    assert shown == AWKWARD.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")
    assert page.locator("img:not([src^='data:image/jpeg'])").count() == 0
    assert (page.title(), page.locator("script").count()) == ("flawed · latentstore", 1)


def test_a_phone_need_not_scroll_sideways(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
