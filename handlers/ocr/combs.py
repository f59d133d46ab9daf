"""Joins the characters that a form has in a row of boxes, one to a box."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

import cv2
import numpy as np
from PIL.Image import fromarray

from servekit.runtime import Image, NDArray

from . import crops, geometry, ink
from .line import Line, Place
from .recognition import Recogniser

_MIN_BOXES = 3
_LATIN = str.maketrans("\u5de5\u3007\u4e00", "IO-")  # alone, these pass for Chinese
_MAX_PITCH = 2.5  # in line heights
_CELL = 32  # pixels for each box, in the crop that shows their sides


class _Single(NamedTuple):
    x: float
    y: float
    height: float
    place: Place
    line: Line


def with_combs_joined(
    recogniser: Recogniser, page: Image, lines: Sequence[Line], angle: float, scale: float = 1
) -> list[Line]:
    """`page` may be smaller than the lines' boxes by `scale`, if they are a PDF's own text."""
    joined, used = [], set[Line]()
    for row in _rows([each for line in lines for each in _singles(line, angle)]):
        own = {each.line for each in row}
        is_whole = sum(len(_singles(line, angle)) for line in own) == len(row)
        if is_whole and (comb := _as_comb(recogniser, page, row, angle, scale)):
            joined.append(comb)
            used |= own
    return [line for line in lines if line not in used] + joined


def _singles(line: Line, angle: float) -> list[_Single]:
    """The line's characters, if each stands alone. A box's side may be read as a bar."""
    words = line.text.replace("|", " ").split()
    if any(len(each) > 1 for each in words) or math.cos(geometry.direction(line.box) - angle) < 0.9:
        return []
    left, top, right, bottom = geometry.bounds(line.box, angle).tolist()
    if line.known_words:
        middles = (geometry.bounds(each.box, angle)[::2].mean() for each in line.known_words)
        pairs = zip(middles, line.known_words, strict=True)
        return [
            _Single(x, (top + bottom) / 2, bottom - top, Place(e.text, 0), line) for x, e in pairs
        ]
    places = [each for each in line.places if each.character not in " |"]
    xs = [each.x for each in places] if len(places) > 1 else [0.5] * len(places)
    return [
        _Single(left + x * (right - left), (top + bottom) / 2, bottom - top, each, line)
        for x, each in zip(xs, places, strict=True)
    ]


def _rows(singles: Sequence[_Single]) -> Iterator[list[_Single]]:
    """Characters side by side at an even pitch."""
    rows: list[list[_Single]] = []
    for single in sorted(singles, key=lambda each: each.x):
        for row in reversed(rows):
            last = row[-1]
            most = 1.4 * (last.x - row[-2].x) if row[1:] else _MAX_PITCH * last.height
            if abs(single.y - last.y) < 0.3 * last.height and single.x - last.x < most:
                row.append(single)
                break
        else:
            rows.append([single])
    return (row for row in rows if len(row) >= _MIN_BOXES)


def _as_comb(
    recogniser: Recogniser, page: Image, row: Sequence[_Single], angle: float, scale: float
) -> Line | None:
    count, y = len(row), median(each.y for each in row)
    pitch = median(b.x - a.x for a, b in pairwise(row))
    left, right = row[0].x - pitch / 2, row[-1].x + pitch / 2
    height = median(each.height for each in row)
    reach = 1.25 * max(pitch, height)
    box = geometry.from_bounds([left, y - reach, right, y + reach], angle)
    if pitch < height / 3 or not _has_sides(page, box * scale, count):
        return None
    whole = geometry.from_bounds([left, y - height / 2, right, y + height / 2], angle)
    if (first := row[0].line).known_words:
        text = "".join(each.place.character for each in row)
        word = replace(first.known_words[0], text=text, box=whole)
        return replace(first, box=whole, known_text=text, known_words=[word])
    xs, half = [(each.x - left) / (right - left) for each in row], min(0.38 * pitch, 0.3 * height)
    parts = [
        geometry.section(whole, x - half / (right - left), x + half / (right - left)) for x in xs
    ]
    again = _read_side_by_side(recogniser, page, parts)
    places = [
        (
            new
            if new and old.place.character in "0Oo1Il" and new.character in "0O1I"
            else old.place
        )._replace(x=x)
        for old, new, x in zip(row, again, xs, strict=True)
    ]
    if sum(each.character.isascii() for each in places) > count / 2:
        places = [each._replace(character=each.character.translate(_LATIN)) for each in places]
    return Line(places, fmean(each.score for each in places), whole)


def _read_side_by_side(
    recogniser: Recogniser, page: Image, boxes: Sequence[NDArray]
) -> Sequence[Place | None]:
    """Its neighbours tell the recogniser whether a ring is a zero or a letter."""
    cut = [crops.cut(page, each, round(crops.natural_width(each, 48)), 48) for each in boxes]
    strip = fromarray(np.hstack(cut))
    (line,) = recogniser.skim(strip, [geometry.from_bounds([0, 0, *strip.size], 0)])
    read = [each for each in line.places if not each.character.isspace()]
    return read if len(read) == len(boxes) else [None] * len(boxes)


def _has_sides(page: Image, box: NDArray, count: int) -> bool:
    """Whether a stroke parts each two characters, and ends with their row. A table's goes on."""
    tall = round(count * _CELL / geometry.aspect(box))
    grey = crops.cut_grey(page, box, count * _CELL, tall)
    is_ink = cv2.absdiff(grey, np.full_like(grey, ink.quantile(grey, 0.6))) > 30
    marks = ink.find_marks(255 * ink.runs(is_ink, (tall // 7, 1)), 0)
    x, (_, top, _, bottom) = marks.centres[:, 0] / _CELL, marks.bounds.T
    is_side = (top > 0) & (top < 0.6 * tall) & (bottom > 0.6 * tall) & (bottom < tall)
    return all((is_side & (np.abs(x - number) < 0.22)).any() for number in range(1, count))
