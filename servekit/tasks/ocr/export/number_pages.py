"""Seeded pages of printed numbers, and the count of those that an OCR reader gets wrong."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import cycle, islice, product
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# From Debian's fonts-liberation and fonts-dejavu-core. Pillow finds them by name.
FONTS = (
    "LiberationSans-Regular.ttf",
    "LiberationSerif-Regular.ttf",
    "LiberationMono-Regular.ttf",
    "LiberationSansNarrow-Regular.ttf",
    "LiberationSans-Bold.ttf",
    "DejaVuSans.ttf",
    "DejaVuSerif-Bold.ttf",
)
Layout = Literal["lines", "table", "ruled table"]

_LABELS = ("Rent", "Fees", "Total", "Balance", "Account", "Refund", "Order", "Tax", "Stock")
_ROWS, _COLUMNS = 6, 3
_LABEL = re.compile("^( ?[A-Za-z]{2,})+")
_DASHES = re.compile("[\u2010-\u2015\u2212]")


class Row(NamedTuple):
    label: str
    numbers: list[str]
    top: float
    bottom: float


class Reading(NamedTuple):
    """A line of text that a reader found, and the centre of its box."""

    text: str
    x: float
    y: float


@dataclass(frozen=True)
class NumberPage:
    image: Image.Image
    rows: list[Row]
    description: str

    @property
    def count(self) -> int:
        return sum(len(row.numbers) for row in self.rows)

    def misread(self, readings: Sequence[Reading]) -> list[str]:
        """One description for each number that is wrong, missing or invented."""
        errors = []
        for row in self.rows:
            own = sorted((r for r in readings if row.top <= r.y < row.bottom), key=lambda r: r.x)
            text = _DASHES.sub("-", " ".join(reading.text for reading in own))
            wrong = _count_wrong([_DASHES.sub("-", each) for each in row.numbers], text)
            errors += [f"{self.description}: {' '.join(row.numbers)!r} in {text!r}"] * wrong
        return errors


def number_pages(
    count: int, seed: int, fonts: Sequence[str] = FONTS, has_marks: bool = False
) -> Iterator[NumberPage]:
    """The pages take each font and layout in turn, at 18 to 34 px. With `has_marks`, the numbers
    have raised digits and underscores."""
    rng = random.Random(seed)
    for name, layout in islice(cycle(product(fonts, get_args(Layout))), count):
        yield _draw(
            rng,
            ImageFont.truetype(name, rng.randint(18, 34)),
            layout,
            _marked if has_marks else _number,
        )


def readings_in(reply: Any) -> list[Reading]:
    """The lines of servekit's reply for one page."""
    return [Reading(each["text"], *np.mean(each["box"], 0)) for each in reply["pages"][0]["lines"]]


def _count_wrong(numbers: list[str], text: str) -> int:
    """Spacing doesn't matter in a row that is otherwise right, nor does the label's spelling."""
    words = _LABEL.sub("", text).split()
    if "".join(words) == "".join(numbers):
        return 0
    changes = SequenceMatcher(None, numbers, words).get_opcodes()
    return sum(max(1, end - start) for kind, start, end, _, _ in changes if kind != "equal")


def _run_of_one_digit(rng: random.Random) -> str:
    run = rng.choice("01147" if rng.random() < 0.5 else "0123456789") * rng.randint(3, 8)
    digits = f"{rng.randint(1, 99)}{run}" if rng.random() < 0.5 else f"{run}{rng.randint(0, 9)}"
    return f"{int(digits) / 100:,.2f}" if rng.random() < 0.3 else digits


def _signed_amount(rng: random.Random) -> str:
    amount = f"{rng.uniform(0, 10 ** rng.randint(1, 4)):,.{rng.randint(0, 2)}f}"
    return rng.choice(["-{}", "-{}", "-{}", "\u2212{}", "+{}", "({})", "-{}%"]).format(amount)


def _single_digit(rng: random.Random) -> str:
    return rng.choice("0123456789")


def _dash(rng: random.Random) -> str:
    return rng.choice("-\u2013\u2014")


def _number(rng: random.Random) -> str:
    kinds: list[Callable[[random.Random], str]]
    kinds = [_run_of_one_digit, _signed_amount, _single_digit, _dash]
    return rng.choices(kinds, weights=[3, 3, 3, 1])[0](rng)


def _marked(rng: random.Random) -> str:
    forms = ["{}\u00b9", "{}\u00b2", "{}\u00b3", "{}_b.txt", "__v{}__"]
    return rng.choice(forms).format(rng.randint(10, 9999))


def _draw(
    rng: random.Random,
    font: ImageFont.FreeTypeFont,
    layout: Layout,
    make: Callable[[random.Random], str],
) -> NumberPage:
    size = font.size
    pitch, margin = round(size * rng.uniform(1.5, 2.1)), round(size * rng.uniform(1, 2))
    columns = 1 if layout == "lines" else _COLUMNS
    rows = [
        Row(label, [make(rng) for _ in range(columns)], top, top + pitch)
        for number, label in enumerate(rng.sample(_LABELS, _ROWS))
        for top in [margin + number * pitch]
    ]
    widest = max(font.getlength(text) for row in rows for text in [row.label, *row.numbers])
    cell, padding = round(widest + size * rng.uniform(1.5, 3)), round(size * rng.uniform(0.3, 0.6))
    right, bottom = margin + (columns + 1) * cell, margin + _ROWS * pitch
    image = Image.new("RGB", (right + margin, bottom + margin), "white")
    draw = ImageDraw.Draw(image)
    for row in rows:
        y = (row.top + row.bottom) / 2
        first = f"{row.label} {row.numbers[0]}" if layout == "lines" else row.label
        draw.text((margin + padding, y), first, "black", font, anchor="lm")
        for column, text in enumerate([] if layout == "lines" else row.numbers, 2):
            draw.text((margin + column * cell - padding, y), text, "black", font, anchor="rm")
    if layout == "ruled table":
        colour = rng.choice(["black", "silver"])
        for y in range(margin, bottom + 1, pitch):
            draw.line((margin, y, right, y), colour)
        for x in range(margin, right + 1, cell):
            draw.line((x, margin, x, bottom), colour)
    return NumberPage(image, rows, f"{' '.join(map(str, font.getname()))} {size} px, {layout}")
