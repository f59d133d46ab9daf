"""Numbers, signs, dashes and rows: what word F1 hides."""

import re

import numpy as np
import pytest
from PIL import Image, ImageDraw

from servekit.tasks.ocr.export.number_pages import FONTS, Reading, number_pages, readings_in
from tests.pages import blank, font, squashed, write
from tests.support import ROOT

CASES = sorted(path for path in (ROOT / "tests/cases/ocr").iterdir() if path.suffix != ".txt")


@pytest.fixture
def fonts():
    return [font(name, 24) for name in FONTS]


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_each_hard_case_is_read_exactly(read, path):
    reply = read(path.read_bytes())
    assert squashed(reply["text"]) == squashed(path.with_suffix(".txt").read_text("utf-8"))
    assert "warnings" not in reply["pages"][0]


def test_at_most_one_number_in_a_hundred_is_misread(read, fonts):
    pages = list(number_pages(21, seed=0))
    errors = [e for page in pages for e in page.misread(readings_in(read(page.image)))]
    assert len(errors) <= 0.01 * sum(page.count for page in pages), errors


def test_runs_of_a_digit_in_condensed_sentences_keep_their_length(read):
    numbers = ["97777777", "71111", "9888888", "511,111", "8,222,222", "6222222", "2111111"]
    page, typeface = blank(900, 330), font("LiberationSansNarrow-Regular.ttf", 26)
    for row, number in enumerate(numbers):
        line = f"The order was paid with {number} and then sent to the harbour office"
        ImageDraw.Draw(page).text((26, 26 + 40 * row), line, "black", typeface)
    assert re.findall(r"\d[\d,]*", read(page.resize((560, 330)))["text"]) == numbers


def test_the_sweep_counts_lost_changed_and_invented_numbers(fonts):
    (_, page) = number_pages(2, seed=0)
    right = [
        Reading(text, x, row.top + 1)
        for row in page.rows
        for x, text in enumerate([row.label, *row.numbers])
    ]
    assert page.misread(right) == []
    assert len(page.misread(right[:-1])) == 1
    assert len(page.misread([*right[:-1], right[-1]._replace(text="9" + right[-1].text)])) == 1
    assert len(page.misread([*right, right[-1]._replace(text="31", x=9)])) == 1
    assert len(page.misread([])) == page.count


@pytest.mark.parametrize("name", ["LiberationMono-Regular.ttf", "DejaVuSans.ttf"])
def test_every_digit_alone_in_an_image(read, name):
    for digit in "0123456789":
        page = blank(64, 64)
        ImageDraw.Draw(page).text((32, 32), digit, "black", font(name, 32), anchor="mm")
        assert read(page)["text"] == digit


def test_digits_and_dashes_in_light_print_on_a_turned_page(read):
    page, rows = blank(520, 200, "#203040"), [("Rent", "7", "-"), ("Fees", "-", "1")] * 2
    for left, cells in zip((30, 250, 420), zip(*rows, strict=True), strict=True):
        write(page, cells, (left, 20), colour="white", leading=1.7)
    assert squashed(read(page.rotate(90, expand=True))["text"]) == ["".join(row) for row in rows]


def test_rules_and_specks_are_no_dashes(read):
    page = write(blank(700, 160), ["Signed by", "Dated"], (30, 30), leading=2)
    draw = ImageDraw.Draw(page)
    draw.line((200, 44, 650, 44), "black", 2)
    draw.ellipse((400, 90, 403, 93), "black")
    assert read(page)["text"] == "Signed by\nDated"


@pytest.mark.parametrize("degrees", [-3, -1, 1.5, 3.5])
def test_values_far_from_their_labels_stay_in_their_rows_on_a_tilted_page(read, degrees):
    labels, values = ["Mass", "Span", "Height", "Seats"], ["72 kg", "9 m", "4.25 m", "8"]
    page = write(write(blank(1200, 190), labels, (30, 24)), values, (1060, 24))
    text = read(page.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="white"))
    assert squashed(text["text"]) == squashed(
        "\n".join(map(" ".join, zip(labels, values, strict=True)))
    )


@pytest.mark.parametrize("degrees", [90, 270])
def test_notes_in_the_margin_come_last_in_their_own_order(read, degrees):
    lines = ["Packing list", "Bolts 40"]
    notes = ["Goods remain our property until they are paid for", "Printed on recycled paper"]
    page = write(blank(500, 520), lines, (150, 60))
    page.paste(write(blank(480, 60), notes, (5, 5), 17).rotate(degrees, expand=True), (10, 20))
    assert read(page)["text"].splitlines() == lines + notes


def test_dot_matrix_print_is_read_once(read):
    lines, dots, page = ["BB 03/11/2029", "BATCH 7782 C"], blank(130, 34, 0, "1"), blank(650, 170)
    ImageDraw.Draw(dots).text((3, 2), "\n".join(lines), 1, font("DejaVuSansMono.ttf", 11))
    for y, x in 5 * np.argwhere(np.asarray(dots)):
        ImageDraw.Draw(page).ellipse((x - 1.6, y - 1.6, x + 1.6, y + 1.6), "black")
    assert squashed(read(page)["text"]) == squashed("\n".join(lines))
