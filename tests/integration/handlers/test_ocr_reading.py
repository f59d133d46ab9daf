"""What the OCR archive reads, on drawn pages."""

import numpy as np
import pytest
from PIL import Image, ImageFont, ImageOps

from servekit.common.samples import sample
from tests.pages import blank, f1, note, sentences, write
from tests.support import encoded

LINES = sentences(4)


def boxes(reply):
    return np.array([line["box"] for line in reply["pages"][0]["lines"]])


def test_boxes_hug_their_text_clockwise_from_its_top_left(read):
    page = note(LINES[:1])
    left, top, right, bottom = ImageOps.invert(page).getbbox()
    reply = read(page)
    assert reply["text"] == LINES[0]
    assert (reply["pages"][0]["width"], reply["pages"][0]["height"]) == page.size
    ink = [[left, top], [right, top], [right, bottom], [left, bottom]]
    assert np.abs(boxes(reply)[0] - ink).max() <= 10


@pytest.mark.parametrize("degrees", [7, -15, 35, 90, 180, 270, 172, 100])
def test_turned_pages_read_as_upright_ones(read, degrees):
    page = note(LINES).rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    reply = read(page)
    assert reply["text"].splitlines() == LINES
    across = boxes(reply)[0, 1] - boxes(reply)[0, 0]
    expected = np.exp(-1j * np.radians(degrees))
    assert abs(np.angle(complex(*across) / expected)) < 0.05


def test_an_upright_fax_header_does_not_decide_for_an_upside_down_page(read):
    header = "Received from the harbour office on Monday morning, page one of one"
    page = blank(760, 330)
    page.paste(note(LINES).rotate(180), (0, 90))
    lines = read(write(page, [header], (10, 10), 18))["text"].splitlines()
    assert lines == [*LINES, header]


def test_boxes_are_in_the_pixels_that_a_viewer_shows(read):
    page, exif = note(LINES), Image.Exif()
    exif[0x0112] = 6
    stored = encoded(page.rotate(90, expand=True), "JPEG", exif=exif, quality=95)
    assert np.abs(boxes(read(stored)) - boxes(read(page))).max() <= 4


def test_a_label_on_its_side_is_read_with_the_rest(read):
    page = write(blank(760, 420), LINES, (160, 100))
    page.paste(
        write(blank(300, 40), ["Monthly revenue"], (10, 4)).rotate(90, expand=True), (30, 60)
    )
    assert f1(read(page)["text"], [*LINES, "Monthly revenue"]) == 1


@pytest.mark.parametrize(
    ("paper", "inks"),
    [
        ("#101820", ["white"]),
        ((0, 0, 0, 0), ["white"]),
        ((255, 255, 255, 0), ["white"]),
        ((0, 0, 0, 0), ["black"]),
        ((0, 0, 0, 0), ["white", "black"]),
    ],
)
def test_text_on_dark_and_transparent_backgrounds(read, paper, inks):
    page = blank(600, 140, paper, "RGBA")
    for number, ink in enumerate(inks):
        write(page, [LINES[number]], (20, 20 + 50 * number), colour=ink)
    assert read(page)["text"].splitlines() == LINES[: len(inks)]


@pytest.mark.parametrize("size", [12, 32, 150])
@pytest.mark.parametrize("text", ["Invoice total 1234.50", "EXIT", "42"])
def test_a_line_with_no_margin(read, text, size):
    page = note([text], size)
    assert read(page.crop(ImageOps.invert(page).getbbox()))["text"] == text


def test_a_very_long_line(read):
    (line,) = sentences(1, words=70)
    page = write(
        blank(round(ImageFont.load_default(20).getlength(line)) + 40, 60), [line], (20, 16), 20
    )
    assert f1(read(page)["text"], [line]) >= 0.98


@pytest.mark.parametrize("points", [3, 5])
def test_small_print_among_large_on_a_300_dpi_page(read, points):
    page, small = blank(2480, 3508), sentences(3, seed=1)
    write(page, ["Annual report"], (200, 200), 220)
    write(page, LINES, (200, 700), 50)
    write(page, small, (1500, 3300), round(points * 300 / 72), leading=1.25)
    *large, first, second, third = read(page)["text"].splitlines()
    assert large == ["Annual report", *LINES]
    assert f1(f"{first} {second} {third}", small) >= 0.9


def test_a_screenshot_12000_pixels_tall(read):
    lines = sentences(48)
    page = write(blank(1080, 12000), lines, (40, 40), 15, leading=16.5)
    text = read(page)["text"]
    assert f1(text, lines) >= 0.99
    assert len(text.splitlines()) == len(lines)


@pytest.mark.parametrize("degrees", [0, 4, 180])
def test_columns_are_read_one_after_the_other(read, degrees):
    columns = [sentences(5, 4, seed) for seed in range(3)]
    (title,) = sentences(1, 12, seed=9)
    page = write(blank(1260, 420), [title], (60, 30), 26)
    for number, lines in enumerate(columns):
        write(page, lines, (40 + 400 * number, 110), 20)
    write(page, ["Page 7"], (40, 360), 20)
    page = page.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    expected = [title, *columns[0], *columns[1], *columns[2], "Page 7"]
    assert read(page)["text"].splitlines() == expected


def test_the_cells_of_a_row_stay_on_one_line(read):
    lines = read(sample("receipt.png"))["text"].splitlines()
    assert lines[2:6] == [
        "Flat white 3.80",
        "Rye sourdough 5.40",
        "Almond croissant 2.95",
        "TOTAL 12.15",
    ]


def test_a_table_with_long_descriptions_is_no_pair_of_columns(read):
    columns = {30: LINES, 620: ["1", "12", "7", "3"], 760: ["4.50", "18.00", "0.99", "120.00"]}
    page = blank(900, 220)
    for left, cells in columns.items():
        write(page, cells, (left, 30), leading=1.7)
    rows = [" ".join(cells) for cells in zip(*columns.values(), strict=True)]
    assert read(page)["text"].splitlines() == rows


@pytest.mark.parametrize(
    "page",
    [blank(1, 1), blank(900, 700), blank(30000, 1), blank(3, 9000, "black"), "cat", "coffee"],
    ids=lambda each: str(getattr(each, "size", each)),
)
def test_no_text_is_an_empty_answer(read, page):
    reply = read(sample(f"{page}.jpg") if isinstance(page, str) else page)
    assert reply["text"] == ""
    assert reply["pages"][0]["lines"] == []


def test_min_score_drops_lines(read):
    page = note(LINES)
    scores = sorted(line["score"] for line in read(page)["pages"][0]["lines"])
    kept = read(page, min_score=(scores[0] + scores[-1]) / 2)["pages"][0]["lines"]
    assert 0 < len(kept) < len(LINES)


def test_regions_are_read_in_the_order_given(read):
    page = note(LINES)
    found = boxes(read(page)).tolist()
    (left, top), _, (right, bottom), _ = found[0]
    regions = [found[2], [0, 140 + 20, 200, page.height + 50], [left, top, right, bottom]]
    reply = read(page, regions=regions)
    assert [line["text"] for line in reply["pages"][0]["lines"]] == [LINES[2], "", LINES[0]]
    assert boxes(reply)[0].tolist() == found[2]
