"""Splits a line into words, from where the recogniser saw each character, and fits each box to its
ink. In Chinese and Japanese, each character is a word."""

from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np

from servekit.runtime import Image, NDArray

from . import crops, geometry, ink
from .line import Line, Place, Word, is_unspaced
from .right_to_left import is_right_to_left, logical_order

_HEIGHT = 36
_MAX_WIDTH = 2**14
_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])

# In line heights.
_MARGIN = 0.1  # above and below the line's box, which may cut off an accent or a tail
_REACH = 0.75  # from where a word's first or last character was read, to the end of its ink
_MIN_RULE = 1.6


def words_of(page: Image, line: Line) -> list[Word]:
    """Return the line's words in reading order."""
    if line.known_words or not line.text:
        return list(line.known_words)
    places = line.places or _spread_evenly(line.known_text)
    box = geometry.trimmed(line.box, -_MARGIN)
    width = int(np.clip(crops.natural_width(box, _HEIGHT), 1, _MAX_WIDTH))
    is_ink = _own_ink(crops.cut_grey(page, box, width, _HEIGHT))
    columns = is_ink.sum(axis=0)
    pixel = np.array([(box[1] - box[0]) / width, (box[3] - box[0]) / _HEIGHT])  # on the page
    is_mixed = not line.text.isascii() and any(map(is_right_to_left, line.text))

    groups, reach = _groups(places), _REACH * _HEIGHT
    seams = [_seam(columns, a[-1].x * width, b[0].x * width) for a, b in pairwise(groups)]
    words = []
    for group, start, end in zip(groups, [0, *seams], [*seams, width], strict=True):
        start = max(start, int(group[0].x * width - reach))
        end = max(start + 1, min(end, int(group[-1].x * width + reach)))
        left, top, wide, tall = cv2.boundingRect(is_ink[:, start:end])
        if not wide:
            left, top, wide, tall = 0, _HEIGHT // 5, end - start, 3 * _HEIGHT // 5
        corners = (_SQUARE * (wide, tall) + (start + left, top)) @ pixel + box[0]
        text = "".join(place.character for place in group)
        text = logical_order(text) if is_mixed and line.places else text
        words.append(Word(text, min(place.score for place in group), corners))
    return _in_order_of(line.text, words) if is_mixed else words


def _spread_evenly(text: str) -> list[Place]:
    return [Place(each, (number + 0.5) / len(text)) for number, each in enumerate(text)]


def _groups(places: Sequence[Place]) -> list[list[Place]]:
    groups: list[list[Place]] = [[]]
    for place in places:
        last = groups[-1][-1].character if groups[-1] else ""
        if place.character.isspace() or is_unspaced(place.character) or is_unspaced(last):
            groups.append([])
        if not place.character.isspace():
            groups[-1].append(place)
    return [group for group in groups if group]


def _own_ink(grey: NDArray) -> NDArray:
    """Mark the line's own ink, without rules, and without parts of the lines above and below."""
    _, is_light = cv2.threshold(grey, 0, 1, cv2.THRESH_BINARY | cv2.THRESH_OTSU)
    edges = np.concatenate([is_light[2], is_light[-3], is_light[:, 0], is_light[:, -1]])
    is_ink: NDArray = 1 - is_light if edges.mean() + is_light.mean() > 1 else is_light
    across = ink.runs(
        is_ink, (1, min(round(_MIN_RULE * _HEIGHT), max(_HEIGHT // 2, grey.shape[1] - 3)))
    )
    is_ink = is_ink - (across | ink.runs(is_ink, (_HEIGHT - 3, 1)))
    _, labels, stats, _ = cv2.connectedComponentsWithStats(is_ink)
    tops, bottoms = stats[:, 1] / _HEIGHT, (stats[:, 1] + stats[:, 3]) / _HEIGHT
    is_own = np.where(tops == 0, bottoms > 0.45, bottoms > 0.18)
    is_own &= np.where(bottoms == 1, tops < 0.55, tops < 0.8) & (stats[:, 4] > 2)
    is_own[0] = False
    own: NDArray = is_own.astype(np.uint8)[np.asarray(labels, int)]
    return own


def _seam(columns: NDArray, start: float, end: float) -> int:
    """Return the column between two characters that has the least ink around it."""
    first = min(int(start), len(columns) - 1)
    between = columns[first : max(first + 1, int(end))]
    inked = np.flatnonzero(np.concatenate([[True], between > between.min(), [True]]))
    middles = (inked[:-1] + inked[1:]) / 2 - 1
    # The gaps within a Chinese character are as wide as those between two, but less central.
    gaps = np.diff(inked) - 1
    best = np.argmax(np.where(gaps, gaps - np.abs(middles - len(between) / 2) / 2, -np.inf))
    return first + round(float(middles[best]) + 0.5)


def _in_order_of(text: str, words: Sequence[Word]) -> list[Word]:
    """Order the words of a line with right-to-left text as they come in that text."""
    waiting, ordered = list(words[::-1] if is_right_to_left(text) else words), []
    for written in text.split():
        if found := next((word for word in waiting if word.text == written), None):
            waiting.remove(found)
            ordered.append(found)
    return ordered + waiting
