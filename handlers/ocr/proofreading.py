"""Each line checked against its own ink, for the spaces and the words that its reading lacks.

The recogniser skips a letter that is not in its dictionary and is sure of the rest, so the score
shows nothing. The sign is ink in the shape of letters, where no character was read.
"""

from dataclasses import replace
from itertools import pairwise
from statistics import median

import cv2
import numpy as np

from servekit.runtime import Image, NDArray

from . import crops, geometry, ink
from .line import Line, Place, is_wide
from .recognition import Recogniser

_HEIGHT = 48
_MIN_ASPECT, _MAX_ASPECT = 1.5, 500
_MIN_SCORE = 0.5  # below this, a reading accounts for no ink
_MIN_CLEAR_SCORE = 0.95  # broken letters have gaps and extra parts, and lower the score
_SQUEEZE = 0.75
_ORNAMENT_LIKENESS = 0.7

# In line heights.
_REACH, _WIDE_REACH = 0.06, 0.55  # from where a character was read to its ink
_MIN_UNREAD_PHRASE = 3
_MIN_UNREAD_WORD = 1.3
_MIN_UNREAD_LETTER = 0.28
_MIN_SPACE = 0.12
_SPACE_CONTEXT = 2.5


def proofread(recogniser: Recogniser, page: Image, line: Line) -> Line:
    if not _MIN_ASPECT <= geometry.aspect(line.box) <= _MAX_ASPECT:
        return line
    width = round(crops.natural_width(line.box, _HEIGHT))
    grey = crops.cut_grey(page, line.box, width, _HEIGHT, is_sharp=True)
    paper = ink.quantile(np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]]), 0.5)
    contrast = cv2.absdiff(grey, np.full_like(grey, paper))
    strongest = ink.quantile(contrast, 0.98)
    marks = ink.find_marks(contrast, 0.5 * strongest)
    is_central = (np.abs(marks.centres[:, 1] / _HEIGHT - 0.5) < 0.25) & (marks.heights < _HEIGHT)
    letters = marks.bounds[is_central & (marks.heights >= 0.2 * _HEIGHT)]  # no rules or leaders

    if _lacks_letters(line, letters, width) and not _is_ornament(line, contrast):
        return replace(line, is_incomplete=True)
    middle = contrast[_HEIGHT // 4 : -_HEIGHT // 4]
    is_inked = middle.max(axis=0) > 0.35 * strongest
    for left, _, right, _ in marks.bounds[is_central].tolist():  # the arms of a T
        is_inked[left:right] = True
    gaps = _unspaced_gaps(line, is_inked)
    spaces = [
        Place(" ", (a.x + b.x) / 2) for a, b in gaps if _is_space(recogniser, page, line, a, b)
    ]
    return replace(line, places=sorted([*line.places, *spaces], key=lambda place: place.x))


def _lacks_letters(line: Line, letters: NDArray, width: int) -> bool:
    """Whether a word's length of ink, or two letters of a clear line, lie where none was read."""
    is_read = np.zeros(len(letters), bool)
    read = [place for place in line.places if not place.character.isspace()]
    if read and len(letters) and line.score >= _MIN_SCORE:
        xs = width * np.array([[place.x] for place in read])
        reach = np.array([[_WIDE_REACH if is_wide(place.character) else _REACH] for place in read])
        distances = np.maximum(letters[:, 0] - xs, xs - letters[:, 2])  # by character and letter
        nearest = distances.min(axis=1, keepdims=True).clip(max=_WIDE_REACH * _HEIGHT)
        is_read = (distances <= np.maximum(_HEIGHT * reach, nearest)).any(axis=0)
    unread = (letters[:, 2] - letters[:, 0])[~is_read] / _HEIGHT
    lacks_two = line.score >= _MIN_CLEAR_SCORE and (unread >= _MIN_UNREAD_LETTER).sum() >= 2
    # Stains read as a few unsure characters, and an unknown script as none or as sure ones.
    least = _MIN_UNREAD_PHRASE if 0 < line.score < _MIN_SCORE else _MIN_UNREAD_WORD
    return bool(lacks_two or unread.sum() >= least)


def _is_ornament(line: Line, contrast: NDArray) -> bool:
    """Whether the ink repeats itself, as a row of stars or a bar code does and text does not."""
    if len(line.text) > 4 and len(set(line.text)) <= 2 and not line.text[0].isalnum():
        return True
    if contrast.shape[1] < 5 * _HEIGHT:
        return False
    rows = contrast - contrast.mean(axis=1, keepdims=True)
    power = (np.abs(np.fft.rfft(rows, 2 * rows.shape[1])) ** 2).sum(axis=0)
    likeness = np.fft.irfft(power)  # with itself, by the shift in pixels
    return bool(likeness[_HEIGHT // 4 : 2 * _HEIGHT].max() > _ORNAMENT_LIKENESS * likeness[0])


def _unspaced_gaps(line: Line, is_inked: NDArray) -> list[tuple[Place, Place]]:
    """Find neighbouring letters that were read as one word, but are much too far apart for that."""
    pairs = [(a, b) for a, b in pairwise(line.places) if (a.character + b.character).isalnum()]
    if len(pairs) < 3 or line.score < _MIN_CLEAR_SCORE:
        return []
    columns = is_inked.tobytes()
    gaps = [_widest_gap(columns, a.x, b.x) for a, b in pairs]
    least = max(_MIN_SPACE * _HEIGHT, 2.5 * median(gaps))
    return [
        (a, b)
        for (a, b), gap in zip(pairs, gaps, strict=True)
        if gap >= least and not (a.character + b.character).isdigit() and not is_wide(a.character)
    ]


def _is_space(recogniser: Recogniser, page: Image, line: Line, a: Place, b: Place) -> bool:
    """Check a gap for a space in a squeezed crop, where the recogniser sees spaces best."""
    context = _SPACE_CONTEXT / geometry.aspect(line.box)
    part = geometry.section(line.box, max(0, a.x - context), min(1, b.x + context))
    (squeezed,) = recogniser.skim(page, [part], stretch=_SQUEEZE)
    return f"{a.character} {b.character}" in squeezed.text


def _widest_gap(is_inked: bytes, start: float, end: float) -> int:
    between = is_inked[round(start * len(is_inked)) : round(end * len(is_inked))]
    return max(map(len, between.split(b"\1")))
