"""The page at /ui, in Chromium."""

import pytest
from playwright.sync_api import expect

from servekit.common.samples import sample
from tests.support import plain

MARKUP = "<img src=x onerror=document.title='hacked'>"
expect.set_options(timeout=60_000)


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 380, "height": 800})
    yield page
    page.close()


def give(page, content):
    page.set_input_files("#file", {"name": "my file", "mimeType": "image/png", "buffer": content})


def test_a_model_is_picked_by_keyboard_and_its_result_drawn_in_a_narrow_window(page, server):
    url, asked = server.state.inference_url, []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(f"{url}/ui")
    page.get_by_label("Filter models").fill("ocr")
    expect(page.locator("#models label")).to_have_count(1)
    page.keyboard.press("Enter")
    expect(page.locator("#model-name")).to_contain_text("ocr")
    give(page, sample("receipt.png"))
    expect(page.locator("#result polygon").first).to_be_visible()
    expect(page.locator("#status")).to_contain_text("Answered in")
    expect(page.locator("#curl")).to_contain_text(f"{url}/predictions/ocr")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert all(url in each or each.startswith("data:") for each in asked)


def test_words_and_tables_are_drawn_and_a_pdf_is_offered(page, server):
    page.goto(f"{server.state.inference_url}/ui")
    page.get_by_label("Filter models").fill("ocr")
    page.keyboard.press("Enter")
    for name, value in {"words": "true", "tables": "true", "format": "pdf"}.items():
        page.get_by_label(name, exact=True).select_option(value)
    give(page, sample("receipt.png"))
    expect(page.get_by_role("cell", name="Flat white")).to_be_visible()
    expect(page.locator("polygon", has_text="BAKERY")).not_to_contain_text("SAMPLE")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download ocr.pdf").click()
    assert download.value.path().read_bytes().startswith(b"%PDF")


def test_the_page_asks_for_the_token_and_labels_stay_text(page, folder):
    folder.define_colours(workers=1)
    folder.write("colours.txt", f"{MARKUP}\ngreen\nblue")
    folder.build("colours")
    config = folder.project.config
    config.write_text(config.read_text().replace("authorization=true", "authorization=false"))
    with folder.serving() as server:
        page.goto(f"{server.state.inference_url}/ui")
        page.locator("#token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#login-error")).to_contain_text("refused")
        page.locator("#token").fill(server.token("inference"))
        page.keyboard.press("Enter")
        page.get_by_label("top_k").fill("2")
        give(page, plain("red"))
        expect(page.locator(".ranking li")).to_have_count(2)
        expect(page.locator(".ranking li").first).to_contain_text(MARKUP)
        assert page.title() == "servekit"
        assert server.token("inference") not in page.locator("#curl").inner_text()
