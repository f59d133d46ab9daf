"""Groups the characters of a PDF's page into words, with boxes in the rendering's pixels."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from servekit.runtime.types import Json, NDArray

_UNKNOWN = 0xFFFD
_FIRST_WIDE = 0x2E80  # Chinese and Japanese follow, in which each character is a word
_FIRST_HANGUL, _LAST_HANGUL, _FIRST_SURROGATE = 0xAC00, 0xD7AF, 0xD800
_MAX_TURN = 0.1  # within a word, in radians

# In font sizes.
_MAX_GAP = 1  # within a word
_DESCENT, _ASCENT = 0.25, 0.85


class Characters(NamedTuple):
    """A column for each fact, as pdf_process/characters.py writes them. Places are in points."""

    code: NDArray  # a UTF-16 unit
    run: NDArray  # the number of its text object, or -1
    is_unmapped: NDArray
    lacks_glyph: NDArray
    left: NDArray
    right: NDArray
    bottom: NDArray
    top: NDArray
    x: NDArray  # on the baseline
    y: NDArray


class PlacedWord(NamedTuple):
    text: str
    box: NDArray
    line_box: NDArray
    font: str
    follows_space: bool
    is_drawn: bool
    lacks_glyph: bool


def find_words(facts: Json, columns: bytes) -> list[PlacedWord]:
    """Return the words in the order of drawing."""
    table = np.frombuffer(columns).reshape(len(Characters._fields), -1)
    every = Characters(*table)
    kept = np.flatnonzero((every.run >= 0) & ~np.char.isspace(every.code.astype("u4").view("U1")))
    if not len(kept):
        return []
    each = Characters(*table[:, kept])
    font, is_drawn, angle, size = np.array(facts["runs"])[each.run.astype(int)].T
    corners = _turned(_corners(each.left, each.bottom, each.right, each.top), -angle)
    (left, bottom), (right, top) = corners.min(axis=1).T, corners.max(axis=1).T

    is_hangul = (each.code >= _FIRST_HANGUL) & (each.code <= _LAST_HANGUL)
    is_wide = (each.code >= _FIRST_WIDE) & (each.code < _FIRST_SURROGATE) & ~is_hangul
    # The next character may lie on either side, as scripts run both ways.
    gap = np.maximum(left[1:] - right[:-1], left[:-1] - right[1:]) / (1 + is_wide[:-1])
    is_level = (np.abs(np.diff(bottom)) < size[1:]) & (np.abs(np.diff(angle)) < _MAX_TURN)
    continues = is_level & (gap < _MAX_GAP * size[1:]) & (np.diff(is_drawn) == 0)
    follows_space = np.append(True, ~continues | (np.diff(kept) > 1))
    starts = np.flatnonzero(follows_space | is_wide | np.roll(is_wide, 1))

    left, bottom = (np.minimum.reduceat(side, starts) for side in (left, bottom))
    right, top = (np.maximum.reduceat(side, starts) for side in (right, top))
    baseline = (each.y * np.cos(angle) - each.x * np.sin(angle))[starts]
    low = np.minimum(bottom, baseline - _DESCENT * size[starts])
    high = np.maximum(top, baseline + _ASCENT * size[starts])
    boxes, line_boxes = (
        _turned(_corners(*sides), angle[starts]) @ np.array(facts["axes"]) + facts["origin"]
        for sides in ((left, bottom, right, top), (left, low, right, high))
    )
    units = "".join(map(chr, np.where(each.is_unmapped, _UNKNOWN, each.code).astype(int).tolist()))
    texts = (_from_units(units[a:b]) for a, b in pairwise([*starts.tolist(), len(units)]))
    fonts = map(str, font[starts].astype(int).tolist())
    flags = follows_space[starts], is_drawn[starts], np.add.reduceat(each.lacks_glyph, starts)
    return list(map(PlacedWord, texts, boxes, line_boxes, fonts, *np.array(flags, bool).tolist()))


def _corners(left: NDArray, bottom: NDArray, right: NDArray, top: NDArray) -> NDArray:
    """Each rectangle's four corners, clockwise from the top left."""
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]]).transpose(2, 0, 1)


def _turned(corners: NDArray, angles: NDArray) -> NDArray:
    cos, sin = np.cos(angles)[:, None], np.sin(angles)[:, None]
    x, y = corners[..., 0], corners[..., 1]
    return np.array([x * cos - y * sin, x * sin + y * cos]).transpose(1, 2, 0)


def _from_units(units: str) -> str:
    """Join the surrogate pairs."""
    if units.isascii():
        return units
    return units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
