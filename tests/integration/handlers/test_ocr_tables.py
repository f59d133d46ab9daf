"""Tables keep their rows and columns, and prose is no table."""

import pytest

from loadtests.benchmarks.table_pages import FONTS, prose_page, table_page
from tests import pdfs
from tests.pages import font


@pytest.fixture(autouse=True)
def fonts():
    for name in FONTS:
        font(name, 10)


@pytest.mark.parametrize("seed", [0, 16, 22, 3, 4])
def test_each_cell_of_a_drawn_table_is_in_its_place(read, seed):
    page = table_page(seed)
    (table,) = read(page.image, tables=True)["pages"][0]["tables"]
    assert table["rows"] == page.rows, page.description


def test_two_columns_of_prose_have_no_table(read):
    assert read(prose_page(1), tables=True)["pages"][0]["tables"] == []


def shown(rows):
    cells = (
        b"BT /F 10 Tf %d %d Td (%b) Tj ET\n" % (30 + 90 * x, 170 - 14 * y, text.encode())
        for y, row in enumerate(rows)
        for x, text in enumerate(row)
    )
    return pdfs.pdf(b"".join(cells))


def test_columns_that_never_share_a_row_stay_apart_in_a_text_layer(read):
    rows = [
        ["Rent", "900.00", "", "100.00"],
        ["Wages", "", "1,500.00", "1,600.00"],
        ["Fuel", "60.00", "", "1,540.00"],
        ["Refund", "", "12.00", "1,552.00"],
    ]
    (table,) = read(shown(rows), tables=True, text_layer="auto")["pages"][0]["tables"]
    assert table["rows"] == rows


def test_a_numbered_list_is_no_table(read):
    rows = [[f"{number}.", text] for number, text in enumerate(["Board", "Sail", "Land"], 1)]
    assert read(shown(rows), tables=True, text_layer="auto")["pages"][0]["tables"] == []
