"""Seeded pages with one drawn table each, and the cells that it holds."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

FONTS = ("LiberationSans-Regular.ttf", "LiberationSerif-Regular.ttf", "DejaVuSans.ttf")
STYLES = ("grid", "plain", "rows", "heading", "zebra")
_WORDS = (
    "account annual balance bridge cable charge copper delivery engine freight garden harbour "
    "insurance labour licence market meter office paper parts quarter rent repair service steel "
    "storage supply ticket timber travel water window with for and from the of"
)
_HEADINGS = ("Amount", "Cost", "Count", "Paid", "Price", "Rate", "Stock", "Tax", "Total", "Units")

Font = ImageFont.FreeTypeFont


class TablePage(NamedTuple):
    image: Image.Image
    rows: list[list[str]]
    description: str


def table_page(seed: int) -> TablePage:
    rng = random.Random(seed)
    size, style = rng.randint(18, 26), STYLES[seed % len(STYLES)]
    font = ImageFont.truetype(rng.choice(FONTS), size)
    is_wrapped, prose = rng.random() < 0.5, rng.choice(["none", "around", "left", "right"])
    rows, is_numeric = _contents(rng, is_wrapped)
    cells = [[list(_wrapped(text, font, 9 * size)) for text in row] for row in rows]
    margin = rng.uniform(0.6, 1.4) * size
    widths = [
        max(font.getlength(line) for cell in column for line in cell) + 2 * margin
        for column in zip(*cells, strict=True)
    ]
    leading = rng.choice([1.15, 1.25, 1.4]) * size
    padding = rng.choice([0.5, 0.8] if style != "plain" else [0, 0.5, 0.8]) * size
    is_centred = padding > 0 and rng.random() < 0.3
    heights = [max(map(len, row)) * leading + padding for row in cells]

    beside = 19 * size if prose in ("left", "right") else 0
    left, top = 2 * size + beside * (prose == "left"), (7 if prose != "none" else 2) * size
    image = Image.new(
        "RGB",
        (round(sum(widths) + beside + 4 * size), round(sum(heights) + 2 * top)),
        "white",
    )
    draw, y, right = ImageDraw.Draw(image), float(top), left + sum(widths)
    for number, (row, height) in enumerate(zip(cells, heights, strict=True)):
        if style == "zebra" and number % 2 == 0:
            draw.rectangle((left, y, right, y + height), "#e4e4e4")
        if style in ("grid", "rows") or (style == "heading" and number < 2):
            draw.line((left, y, right, y), "black")
        x = float(left)
        for lines, width, is_right in zip(row, widths, is_numeric, strict=True):
            above = (height - len(lines) * leading if is_centred else padding) / 2
            for step, line in enumerate(lines):
                at = x + (width - margin if is_right else margin), y + above + step * leading
                draw.text(at, line, "black", font, anchor="ra" if is_right else "la")
            if style == "grid":
                draw.rectangle((x, y, x + width, y + height), outline="black")
            x += width
        y += height
    if style in ("rows", "heading"):
        draw.line((left, y, right, y), "black")

    if prose == "around":
        for start in (size, y + 1.5 * size):
            write_prose(draw, rng, font, (left, start, right, start + 4 * leading))
    elif beside:
        start = 2 * size if prose == "left" else right + 2 * size
        write_prose(draw, rng, font, (start, 2 * size, start + 17 * size, image.height - 2 * size))
    tilt = rng.choice([0, 0, 0, -1.5, 2])
    image = image.rotate(tilt, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    kinds = [style, f"prose {prose}", f"tilt {tilt}"]
    return TablePage(
        image, rows, ", ".join(kinds + ["wrapped"] * is_wrapped + ["centred"] * is_centred)
    )


def prose_page(seed: int) -> Image.Image:
    """Two columns of running text under a title."""
    rng = random.Random(seed)
    size = rng.randint(18, 24)
    font, width = ImageFont.truetype(rng.choice(FONTS), size), rng.randint(13, 20) * size
    image = Image.new("RGB", (2 * width + 6 * size, 22 * size), "white")
    draw = ImageDraw.Draw(image)
    draw.text((2 * size, size), sentence(rng, 3), "black", font)
    for left in (2 * size, width + 4 * size):
        write_prose(draw, rng, font, (left, 4 * size, left + width, 20 * size))
    return image


def write_prose(
    draw: ImageDraw.ImageDraw, rng: random.Random, font: Font, box: tuple[float, ...]
) -> None:
    left, y, right, bottom = box
    while True:
        text = " ".join(f"{sentence(rng, rng.randint(5, 12))}." for _ in range(rng.randint(1, 4)))
        for line in _wrapped(text, font, right - left):
            if y + font.size > bottom:
                return
            draw.text((left, y), line, "black", font)
            y += 1.25 * font.size
        y += rng.choice([0, 0.6]) * font.size


def _contents(rng: random.Random, is_wrapped: bool) -> tuple[list[list[str]], list[bool]]:
    kinds = [rng.choice(["money", "money", "count", "word"]) for _ in range(rng.randint(2, 4))]

    def value(kind: str) -> str:
        if rng.random() < 0.2:
            return ""
        if kind == "word":
            return sentence(rng, 1)
        amount = rng.random() * 10 ** rng.randint(1, 5)
        return f"{amount:,.2f}" if kind == "money" else str(int(amount))

    rows = [["Item", *rng.sample(_HEADINGS, len(kinds))]]
    for _ in range(rng.randint(4, 8)):
        label = sentence(rng, rng.choice([1, 2, 5, 7] if is_wrapped else [1, 2]))
        rows.append([label, *map(value, kinds)])
    return rows, [False, *(kind != "word" for kind in kinds)]


def sentence(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(_WORDS.split(), k=words)).capitalize()


def _wrapped(text: str, font: Font, width: float) -> Iterator[str]:
    line = ""
    for word in text.split():
        if line and font.getlength(f"{line} {word}") > width:
            yield line
            line = ""
        line = f"{line} {word}".strip()
    yield line
