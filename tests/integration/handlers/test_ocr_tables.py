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


def placed(*items, more=b""):
    shown = (b"BT /F 10 Tf %d %d Td (%b) Tj ET\n" % (x, y, text.encode()) for x, y, text in items)
    return pdfs.pdf(b"".join(shown) + more)


@pytest.mark.parametrize("layer", ["ignore", "auto"])
def test_headings_of_several_lines_span_their_columns_and_a_caption_stays_out(read, layer):
    body = [["Rope", "12", "15"], ["Paint", "7", "9"], ["Nails", "30", "41"]]
    data = placed(
        *[(30, 180, "Table 2."), (80, 180, "What the harbour bought"), (215, 158, "Units")],
        *[(150, 140, "First"), (270, 140, "Second"), (30, 128, "Item")],
        *[(150, 128, "year"), (270, 128, "year"), (30, 55, "Source: the harbour's own accounts")],
        *((30 + 120 * x, 110 - 16 * y, e) for y, row in enumerate(body) for x, e in enumerate(row)),
        more=b"".join(
            b"%d %d m 310 %d l S\n" % (x, y, y)
            for x, y in [(28, 172), (145, 153), (28, 123), (28, 70)]
        ),
    )
    (table,) = read(data, tables=True, text_layer=layer)["pages"][0]["tables"]
    assert table["rows"] == [["Item", "Units", ""], ["", "First year", "Second year"], *body]
    assert table["header_rows"] == 2
    assert table["spans"] == [
        {"row": 0, "column": 0, "rows": 2, "columns": 1},
        {"row": 0, "column": 1, "rows": 1, "columns": 2},
    ]


def test_a_receipts_quantity_price_and_amount_stay_apart_under_long_names(read):
    items = [(30, 170 - 28 * n, "Brass screws, countersunk, in a box of fifty") for n in range(4)]
    figures = [
        (60 + 45 * x, 156 - 28 * n, e)
        for n in range(4)
        for x, e in enumerate(["2", "3.50", "7.00"])
    ]
    (table,) = read(placed(*items, *figures), tables=True, text_layer="auto")["pages"][0]["tables"]
    assert table["rows"].count(["2", "3.50", "7.00"]) == 4


def test_a_charts_labels_are_no_table(read):
    axis = [(30, 40 + 30 * n, str(10 * n)) for n in range(5)]
    values = [(90, 100, "19"), (170, 160, "38"), (250, 70, "9"), (330, 130, "27")]
    assert read(placed(*axis, *values), tables=True, text_layer="auto")["pages"][0]["tables"] == []


def test_evaluate_scores_tables_against_a_csv_beside_each_file(checkout, tmp_path):
    rows = [["Item", "Cost", "Paid"], ["Rope", "12,50", "10"], ["Paint", "7,25", "7"]]
    for name, truth in {"right": rows, "wrong": [*rows[:2], ["Paint", "7,25", "8"]]}.items():
        (tmp_path / f"{name}.pdf").write_bytes(shown(rows))
        (tmp_path / f"{name}.csv").write_text("\r\n".join(map(";".join, truth)), "utf-8-sig")
    printed = checkout.run("evaluate", "ocr", tmp_path).stdout
    assert "adjacency F1: 0.917" in printed  # 22 of 24 pairs
    assert "wholly right: 0.500" in printed


def test_each_page_has_its_number_in_the_file(read):
    reply = read(pdfs.born_digital([["One"], ["Two"], ["Three"]]), pages="2-", text_layer="only")
    assert [each["number"] for each in reply["pages"]] == [2, 3]
