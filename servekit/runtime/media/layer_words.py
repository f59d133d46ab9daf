"""Groups the characters of a PDF's page into words, with boxes in the rendering's pixels."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from servekit.runtime.media.layer_characters import Characters, rectangles, turned
from servekit.runtime.types import Json, NDArray

_FIRST_WIDE = 0x2E80  # Chinese and Japanese follow, in which each character is a word
_FIRST_HANGUL, _LAST_HANGUL, _FIRST_SURROGATE = 0xAC00, 0xD7AF, 0xD800

# In font sizes.
_MAX_GAP = 1  # within a word
_DESCENT, _ASCENT = 0.25, 0.85


class PlacedWord(NamedTuple):
    text: str
    box: NDArray
    line_box: NDArray
    font: str
    follows_space: bool
    is_drawn: bool
    lacks_glyph: bool
    size: float
    is_bold: bool
    widths: list[int]


def find_words(facts: Json, columns: bytes) -> list[PlacedWord]:
    """Return the words in the order of drawing."""
    if not (each := Characters.read(facts, columns)):
        return []
    is_hangul = (each.code >= _FIRST_HANGUL) & (each.code <= _LAST_HANGUL)
    is_wide = (each.code >= _FIRST_WIDE) & (each.code < _FIRST_SURROGATE) & ~is_hangul
    is_apart = each.gaps / (1 + is_wide[:-1]) >= _MAX_GAP * each.size[1:]
    follows_space = np.append(True, is_apart | each.follows_space[1:])
    starts = np.flatnonzero(follows_space | is_wide | np.roll(is_wide, 1))

    left, bottom, baseline = (
        np.minimum.reduceat(side, starts) for side in (each.left, each.bottom, each.baseline)
    )
    right, top, size = (np.maximum.reduceat(e, starts) for e in (each.right, each.top, each.size))
    low = np.minimum(bottom, baseline - _DESCENT * size)
    high = np.maximum(top, baseline + _ASCENT * size)
    axes = np.array(facts["axes"])
    boxes, line_boxes = (
        turned(rectangles(*sides), each.angle[starts]) @ axes + facts["origin"]
        for sides in ((left, bottom, right, top), (left, low, right, high))
    )
    units, spans = "".join(map(chr, each.code.tolist())), list(pairwise([*starts.tolist(), None]))
    widths = np.rint(1000 * (each.right - each.left) / each.size.clip(1e-3)).astype(int).tolist()
    flags = follows_space[starts], each.is_drawn[starts], np.add.reduceat(each.lacks_glyph, starts)
    return list(
        map(
            PlacedWord,
            (_from_units(units[a:b]) for a, b in spans),
            boxes,
            line_boxes,
            map(str, each.font[starts].astype(int).tolist()),
            *np.array(flags, bool).tolist(),
            (size * np.linalg.norm(axes[0])).tolist(),
            each.is_bold[starts].astype(bool).tolist(),
            (widths[a:b] for a, b in spans),
        )
    )


def _from_units(units: str) -> str:
    """Join the surrogate pairs."""
    if units.isascii():
        return units
    return units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
