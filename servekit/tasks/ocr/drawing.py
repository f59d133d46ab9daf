"""A picture of an OCR reply: the page with its boxes, and beside it the text that was read."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw

from servekit.runtime.clock import Clock
from servekit.runtime.media.documents import Document
from servekit.runtime.record import Limits
from servekit.runtime.types import Json
from servekit.tasks.drawing_style import COLOURS, font_for
from servekit.tasks.page_warnings import chosen_pages, page_warnings

_WARNING_COLOUR = "#ff00ff"  # unlike any line's
_TABLE_COLOUR = "#00a0a0"
_MAX_PIXELS = 16e6


def draw_reply(
    data: bytes, reply: Json, options: Mapping[str, object], limits: Limits
) -> Iterator[tuple[int, Image.Image]]:
    """Each page's number and picture. `options` are those in force, the YAML's included."""
    with closing(Document(data, limits, Clock())) as document:
        for index, page in zip(document.select(chosen_pages(options)), reply["pages"], strict=True):
            yield index + 1, _draw_page(document.page(index), page)


def _draw_page(page: Image.Image, reading: Json) -> Image.Image:
    scale = min(1.0, math.sqrt(_MAX_PIXELS / (page.width * page.height)))
    width, height = (max(1, round(side * scale)) for side in page.size)
    picture = Image.new("RGB", (2 * width, height), "white")
    picture.paste(page.resize((width, height)))
    draw = ImageDraw.Draw(picture)
    draw.line((width, 0, width, height), "#c0c0c0")
    stroke = max(2, min(width, height) // 600)
    for number, line in enumerate(reading["lines"]):
        box = [(x * scale, y * scale) for x, y in line["box"]]
        beside = [(x + width, y) for x, y in box]
        colour = COLOURS[number % len(COLOURS)]
        for outlined in line.get("words") or [line]:
            corners = [(x * scale, y * scale) for x, y in outlined["box"]]
            draw.line([*corners, corners[0]], colour, width=stroke)
        draw.polygon(beside, outline=colour)
        _write_in_box(picture, line["text"], beside)
    for table in reading.get("tables", ()):
        box = [(x * scale, y * scale) for x, y in table["box"]]
        draw.line([*box, box[0]], _TABLE_COLOUR, width=2 * stroke)
        _write_table(picture, table["rows"], [(x + width, y) for x, y in box])
    for warning in page_warnings(reading):
        for corners in warning.get("boxes") or ():
            for shift in (0, width):
                box = [(x * scale + shift, y * scale) for x, y in corners]
                draw.line([*box, box[0]], _WARNING_COLOUR, width=2 * stroke)
    return picture


def _write_table(
    picture: Image.Image, rows: Sequence[Sequence[str]], box: Sequence[tuple[float, float]]
) -> None:
    """Write the cells in a grid that fills the table's box, over the lines that were written."""
    draw = ImageDraw.Draw(picture)
    origin, across, down = np.array(box[0]), *(np.subtract(box[n], box[0]) for n in (1, 3))
    edges = np.cumsum([0, *(2 + max(map(len, column)) for column in zip(*rows, strict=True))])
    for number, row in enumerate(rows):
        top, bottom = number / len(rows), (number + 1) / len(rows)
        for text, (left, right) in zip(row, pairwise(edges / edges[-1]), strict=True):
            shares = (left, top), (right, top), (right, bottom), (left, bottom)
            cell = [tuple(origin + x * across + y * down) for x, y in shares]
            draw.polygon(cell, "white", _TABLE_COLOUR)
            _write_in_box(picture, text, cell)


def _write_in_box(picture: Image.Image, text: str, box: Sequence[tuple[float, float]]) -> None:
    if not text:
        return
    long, tall = max(1, round(math.dist(box[0], box[1]))), max(1, round(math.dist(box[0], box[3])))
    font = font_for(text, max(8, round(0.7 * tall)))
    ink = Image.new("L", (max(long, round(font.getlength(text)) + 4), tall))
    ImageDraw.Draw(ink).text((ink.width / 2, tall / 2), text, 255, font, anchor="mm")
    angle = math.degrees(math.atan2(box[0][1] - box[1][1], box[1][0] - box[0][0]))
    ink = ink.resize((long, tall)).rotate(angle, Image.Resampling.BICUBIC, expand=True)
    x, y = (sum(axis) / 4 for axis in zip(*box, strict=True))
    picture.paste("black", (round(x - ink.width / 2), round(y - ink.height / 2)), ink)
