"""Each kind of page that OCR tools are known to get wrong, by OCR and from its own text."""

import base64

import pytest

from loadtests.benchmarks.hard_pages import KINDS, hard_page
from loadtests.benchmarks.ocr_hard_pages import OPTIONS, faults
from tests import pdfs
from tests.pages import blank, write


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("layer", "seeds"), [("ignore", [0, 1]), ("auto", range(6))])
def test_a_hard_page_is_read_right(read, kind, layer, seeds):
    for seed in seeds:
        page = hard_page(kind, seed)
        assert faults(page, read(page.pdf, text_layer=layer, **OPTIONS)) == [], seed


def test_a_watermark_comes_last_in_the_text(read):
    texts = [read(hard_page("watermark", 0).pdf, text_layer=e)["text"] for e in ("ignore", "auto")]
    (*read_rows, read_mark), (*rows, mark) = map(str.splitlines, texts)
    assert (read_rows, read_mark[:3], mark) == (rows, "SPE", "SPECIMEN")


def test_a_searchable_copy_of_overprinted_text_gains_no_further_copy(read):
    data = hard_page("fake_bold", 0).pdf
    copy = base64.b64decode(read(data, format="pdf")["document"]["base64"])
    assert pdfs.pdfium_text(copy) == pdfs.pdfium_text(data)


def test_a_decimal_point_after_a_leader_stays_and_so_does_an_ellipsis(read):
    lines = ["Rate ............................  .75", "Wait... then 6.2"]
    assert read(write(blank(600, 130), lines, (20, 20)))["text"] == "Rate .75\nWait... then 6.2"


def test_single_digits_in_a_grid_are_not_joined_as_a_comb_is(read):
    rows = [list("1234"), list("5678"), list("9123")]
    cells = (
        b"%d %d 20 20 re S BT /F 11 Tf %d %d Td (%b) Tj ET\n" % (x, y, x + 7, y + 6, digit.encode())
        for y, row in zip((150, 130, 110), rows, strict=True)
        for x, digit in zip(range(30, 110, 20), row, strict=True)
    )
    data = pdfs.pdf(b"".join(cells))
    for layer in ("ignore", "auto"):
        assert read(data, text_layer=layer)["text"].split() == [e for row in rows for e in row]
