"""A PDF's text never vanishes in rendering."""

import numpy as np
import pytest

from tests.pages import note, squashed
from tests.pdfs import CHINESE, TITLE, cid_font, field, pdf, shown
from tests.support import encoded


@pytest.mark.parametrize(
    ("font", "text", "page"),
    [
        (CHINESE, "渡船 7 点出发", b""),
        (CHINESE, "渡船七点出发", b"/Rotate 90"),
        (cid_font(b"UniJIS-UCS2-H", b"Japan1"), "フェリーの予約", b""),
    ],
    ids=["Chinese", "turned", "Japanese"],
)
def test_a_line_with_no_font_is_read_in_its_place(read, font, text, page):
    footer = b"BT /F 14 Tf 30 70 Td (Thank you) Tj ET"
    reply = read(pdf(TITLE + shown(text) + footer, font, page))
    assert squashed(reply["text"]) == squashed(f"Ferry booking form\n{text}\nThank you")
    assert "warnings" not in reply["pages"][0]


def test_text_that_a_viewer_does_not_show_stays_out_of_the_reply(read):
    for content in (shown("渡船") + b"25 100 200 30 re f", shown("渡船", before=b"3 Tr")):
        assert "渡" not in read(pdf(TITLE + content))["text"]


def test_a_missing_font_with_no_usable_text_gets_a_warning(read):
    (page,) = read(pdf(TITLE + shown("渡船七点"), cid_font(b"Identity-H", b"Identity")))["pages"]
    assert [line["text"] for line in page["lines"]] == ["Ferry booking form"]
    (warning,) = page["warnings"]
    assert warning["type"] == "MissingFont"
    assert np.mean(warning["boxes"][0], axis=0) * 72 / 300 == pytest.approx((58, 85), abs=5)


@pytest.mark.parametrize("value", ["Two adults", "两位成人", "Два билета"])
def test_a_field_with_no_form_and_no_appearance_is_read(read, value):
    assert read(pdf(TITLE, page=field(value)))["text"] == f"Ferry booking form\n{value}"


@pytest.mark.parametrize("flags", [b"/F 2", b"/Ff 8192"], ids=["hidden", "password"])
def test_a_secret_field_is_not_read(read, flags):
    assert "成" not in read(pdf(TITLE, page=field("两位成人", flags)))["text"]


def test_a_tiny_page_of_tiny_text_is_rendered_larger(read):
    data = pdf(b"BT /F 1 Tf 3 10 Td (Ferry booking form) Tj ET", size=(40, 20))
    assert read(data)["text"] == "Ferry booking form"


@pytest.mark.parametrize(("dpi", "width"), [(150, 1152), (600, 288), (2400, 576)])
def test_only_a_scan_of_implausible_resolution_changes_the_rendering(read, dpi, width):
    (page,) = read(encoded(note(["Ferry booking form"]), "PDF", resolution=dpi))["pages"]
    assert page["width"] == pytest.approx(width, abs=1)
