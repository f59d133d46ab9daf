"""The page at /ui, in Chromium."""

import io
import shlex

import pytest
from PIL import Image
from playwright.sync_api import expect

from servekit.common.samples import sample
from tests.detectors import define_finder, scene
from tests.pages import document, note
from tests.support import encoded, plain

MARKUP = "<img src=x onerror=document.title='hacked'>"
expect.set_options(timeout=60_000)


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 380, "height": 800})
    yield page
    page.close()


def give(page, content):
    page.set_input_files("#file", {"name": "my file", "mimeType": "image/png", "buffer": content})


def test_a_model_is_picked_by_keyboard_and_its_result_drawn_in_a_narrow_window(page, real):
    url, asked = real.server.state.inference_url, []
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


def test_words_and_tables_are_drawn_and_a_pdf_is_offered(page, real):
    page.goto(f"{real.server.state.inference_url}/ui")
    page.get_by_label("Filter models").fill("ocr")
    page.keyboard.press("Enter")
    for name, value in {"words": "true", "tables": "true", "format": "pdf"}.items():
        page.get_by_label(name, exact=True).select_option(value)
    give(page, sample("receipt.png"))
    expect(page.get_by_role("cell", name="Flat white")).to_be_visible()
    expect(page.locator("polygon", has_text="BAKERY")).not_to_contain_text("SAMPLE")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download my file.pdf").click()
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


def open_model(page, server, name):
    page.goto(f"{server.state.inference_url}/ui#model={name}")
    expect(page.locator("#model-name")).to_contain_text(name)


def test_each_page_of_a_pdf_stands_beside_its_text_and_curl_saves_the_pdf(page, real):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    open_model(page, real.server, "ocr")
    page.get_by_label("pages", exact=True).fill("2-3")
    page.get_by_label("format", exact=True).select_option("pdf")
    page.set_input_files(
        "#file",
        scan := real.write(
            "scan.pdf", document([note([e]) for e in ("river", "stone", "market")], "PDF")
        ),
    )
    expect(page.locator(".page h3")).to_have_text(["Page 2", "Page 3"])
    expect(page.locator(".page pre")).to_have_text(["stone", "market"])
    expect(page.locator(".page .sheet img")).to_have_count(2)
    expect(page.locator(".page h3").first).to_be_in_viewport()
    page.get_by_role("button", name="Copy").click()
    expect(page.locator("#copied")).to_have_text("Copied")
    real.shell(shlex.split(page.evaluate("navigator.clipboard.readText()")))
    assert scan.with_suffix(".ocr.pdf").read_bytes().startswith(b"%PDF")


def test_a_result_is_renewed_or_marked_and_an_outage_is_plain(page, server, tmp_path):
    open_model(page, server, "moderator")
    page.get_by_label("colours").check()
    page.reload()
    for colour in ("red", "blue"):
        (path := tmp_path / "same.png").write_bytes(plain(colour))
        page.set_input_files("#file", path)
        expect(page.locator(".ranking li").first).to_contain_text(colour)
    path.write_bytes(b"changed since it was chosen")
    page.get_by_label("top_k").fill("1")
    version = server.model("colours").version
    expect(page.locator("#stale")).to_contain_text(f"from version {version}, but the options")
    page.get_by_role("button", name="Run").click()
    expect(page.locator(".ranking li")).to_have_count(1)
    expect(page.locator("#stale")).to_be_hidden()
    give(page, b"\x00\xffno image")
    expect(page.locator("#result .error")).to_contain_text("starting with 00 ff 6e")
    outages = {
        "A proxy can't reach the server (502).": lambda e: e.fulfill(status=502, body="<html>Bad"),
        "The server does not answer. Check that it is running.": lambda each: each.abort(),
    }
    for message, behave in outages.items():
        page.route("**/*", behave)
        page.get_by_role("button", name="Run").click()
        expect(page.locator("#result .error")).to_have_text(message)
        expect(page.locator(".state.ready")).to_have_count(0)


def test_boxes_lie_on_the_decoded_picture_with_their_own_colours_and_rows(page, folder):
    define_finder(folder)
    folder.build("finder")
    upright, exif = (
        scene((480, 300), red=(40, 40, 200, 200), blue=(300, 100, 460, 260)),
        Image.Exif(),
    )
    exif[0x0112] = 6
    with folder.serving() as server:
        open_model(page, server, "finder")
        give(page, encoded(upright.rotate(90, expand=True), "WEBP", exif=exif, lossless=True))
        expect(page.locator(".object")).to_have_count(2)
        shown = Image.open(io.BytesIO(page.locator(".sheet").screenshot())).convert("RGB")
        red, _, blue = shown.getpixel((0.25 * shown.width, 0.5 * shown.height))
        assert red > 200 > blue
        strokes = page.locator(".object polygon").evaluate_all(
            "all => all.map(e => getComputedStyle(e).stroke)"
        )
        assert len(set(strokes)) == 2
        page.locator(".ranking li").first.focus()
        expect(page.locator(".object.chosen")).to_have_count(1)
        page.get_by_role("button", name="Zoom in").click()
        assert page.locator(".sheet").bounding_box()["width"] > 1.4 * shown.width
