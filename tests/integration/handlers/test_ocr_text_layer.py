"""A PDF's own text is used where it is real, and nowhere else."""

import base64
import re

import numpy as np
import pytest

from servekit.runtime import BadRequest
from tests import pdfs
from tests.pages import document, note
from tests.pdfs import TITLE, field, pdf, shown

LINES = ["Ferry booking form", "Two adults and one bicycle", "Total 42.50"]
TEXT = "\n".join(LINES)


def sources(reply):
    return [page["source"] for page in reply["pages"]]


@pytest.mark.parametrize("rotate", [0, 90])
def test_a_layer_gives_what_ocr_gives(read, rotate):
    data = pdfs.edited(pdfs.born_digital([LINES]), lambda p: setattr(p.pages[0], "Rotate", rotate))
    own, by_ocr = (read(data, text_layer=each, words=True) for each in ("auto", "ignore"))
    assert own["text"] == by_ocr["text"] == TEXT
    assert sources(own) == ["text_layer"]
    (a,), (b,) = own["pages"], by_ocr["pages"]
    assert (a["width"], a["height"]) == (b["width"], b["height"])
    boxes = [[w["box"] for line in page["lines"] for w in line["words"]] for page in (a, b)]
    assert np.abs(np.subtract(*boxes)).max() <= 5


def test_a_script_that_the_recogniser_lacks_comes_from_the_layer(read):
    lines = ["Паром отходит в семь часов", "Два взрослых билета"]
    assert read(pdfs.born_digital([lines]), text_layer="auto")["text"] == "\n".join(lines)


def test_pictures_fields_and_scans_are_read_by_ocr(read):
    reply = read(pdfs.born_digital([LINES[:2]], note(LINES[2:])), text_layer="auto")
    assert (reply["text"], sources(reply)) == (TEXT, ["both"])
    assert [e["source"] for e in reply["pages"][0]["lines"]] == ["text_layer", "text_layer", "ocr"]
    filled = read(pdf(TITLE, page=field("Two adults")), text_layer="auto")
    assert filled["text"] == "Ferry booking form\nTwo adults"
    scan = read(document([note(LINES)], "PDF"), text_layer="auto")
    assert (scan["text"], sources(scan)) == (TEXT, ["ocr"])


@pytest.mark.parametrize("shift", [1, 0x3C0, 0xE000], ids=["letters", "Cyrillic", "private"])
def test_a_font_that_names_the_wrong_letters_is_not_believed(read, shift):
    def spoil(file):
        (font,) = file.pages[1].Resources.Font.values()
        moved = re.sub(
            rb"\[.*?\]",
            lambda found: re.sub(rb"\w{4}", lambda c: b"%04x" % (int(c[0], 16) + shift), found[0]),
            font.ToUnicode.read_bytes(),
        )
        font.ToUnicode = file.make_stream(moved)

    data = pdfs.edited(pdfs.born_digital([LINES, LINES]), spoil)
    assert pdfs.pdfium_text(data).count("booking") == 1
    reply = read(data, text_layer="auto")
    assert (reply["text"], sources(reply)) == (f"{TEXT}\n\n{TEXT}", ["text_layer", "ocr"])


@pytest.mark.parametrize(
    "hidden",
    [
        b"BT /F 14 Tf 30 100 Td (secret) Tj ET 25 90 200 30 re f",
        b"BT /F 14 Tf 30 100 Td (Code:secret99) Tj ET 67 90 200 30 re f",
        b"1 g BT /F 14 Tf 30 100 Td (secret) Tj ET",
        b"BT 3 Tr /F 14 Tf 30 100 Td (secret) Tj ET",
        b"BT /F 14 Tf 900 100 Td (secret) Tj ET",
        b"0 0 9 9 re W n BT /F 14 Tf 30 100 Td (secret) Tj ET",
    ],
    ids=["blacked out", "half blacked out", "white", "invisible", "off the page", "clipped"],
)
def test_text_that_a_viewer_does_not_show_is_left_out(read, hidden):
    text = read(pdf(TITLE + hidden), text_layer="auto")["text"]
    assert text.startswith("Ferry booking form")
    assert "secret" not in text


@pytest.mark.parametrize("mode", ["auto", "only"])
def test_text_with_no_font_is_kept(read, mode):
    reply = read(pdf(TITLE + shown("渡船七点出发")), text_layer=mode)
    assert (reply["text"], sources(reply)) == ("Ferry booking form\n渡船七点出发", ["text_layer"])


def test_only_takes_an_earlier_ocrs_layer_and_warns_of_a_page_with_none(read):
    searchable = base64.b64decode(read(note(LINES), format="pdf")["document"]["base64"])
    assert read(searchable, text_layer="only")["text"] == TEXT
    for data in (document([note(LINES)], "PDF"), note(LINES)):
        reply = read(data, text_layer="only")
        assert reply["text"] == ""
        assert [each["type"] for each in reply["pages"][0]["warnings"]] == ["NoTextLayer"]


@pytest.mark.parametrize("other", [{"format": "pdf"}, {"regions": [[0, 0, 9, 9]]}])
def test_options_that_need_ocr_are_refused_with_only(ocr, other):
    (error,) = ocr.answer([pdfs.born_digital([LINES])], text_layer="only", **other)
    assert isinstance(error, BadRequest)
    assert "text_layer" in str(error)
