"""Scripts that the recogniser lacks."""

import json
import zipfile

import numpy as np
import pytest
from PIL import ImageDraw

from tests.pages import blank, font, write

ENGLISH = "The ferry leaves at seven"


def page_with(line):
    page = write(blank(760, 150), [ENGLISH], (30, 20))
    ImageDraw.Draw(page).text((30, 80), line, "black", font("DejaVuSans.ttf", 26))
    return page


@pytest.mark.parametrize(
    "line",
    [
        "Паром отходит от северного причала",
        "Invoice total Сумма для оплаты 45.00",
        "تغادر العبارة من الرصيف الشمالي",
        "Phà rời bến phía bắc lúc bảy giờ",
    ],
    ids=["Russian", "mixed", "Arabic", "Vietnamese"],
)
def test_a_line_in_another_script_gets_a_warning_with_its_box(read, line):
    reply = read(page_with(line))
    assert reply["text"].splitlines()[0] == ENGLISH
    (warning,) = reply["pages"][0]["warnings"]
    assert warning["type"] == "UnreadText"
    assert all(80 < np.mean(box, axis=0)[1] < 115 for box in warning["boxes"])


@pytest.mark.parametrize("size", range(22, 42, 2))
def test_a_line_of_which_one_mark_is_read_gets_the_warning(read, size):
    for line in ("Hello, жёлтые щуки", "сумма. от количество", "товар. утром паром"):
        page = blank(520, 90)
        ImageDraw.Draw(page).text((20, 25), line, "black", font("DejaVuSans.ttf", size))
        assert [each["type"] for each in read(page)["pages"][0]["warnings"]] == ["UnreadText"]


def test_a_region_in_another_script_gets_the_warning_too(read):
    (page,) = read(page_with("Паром отходит"), regions=[[20, 76, 260, 116]])["pages"]
    assert page["warnings"][0]["boxes"] == [page["lines"][0]["box"]]


@pytest.mark.parametrize("line", ["Größe: 12 € — déjà vu, año", "Total ............ 4", "*" * 40])
def test_accents_leaders_and_ornaments_get_no_warning(read, line):
    assert "warnings" not in read(page_with(line), min_score=1)["pages"][0]


def test_the_documented_languages_are_those_of_the_dictionary(checkout):
    with zipfile.ZipFile(checkout.archive("ocr")) as archive:
        known = set(json.loads(archive.read("networks/recogniser/recogniser.json"))["characters"])
    latin = {chr(code) for code in range(0xC0, 0x250)}
    assert latin | set("ə渡臺あア€£¥") <= known
    assert not known & set("ếờẹọṣάςЖאبक한ก¡")
