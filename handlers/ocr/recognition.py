"""Reads the text in boxes."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from servekit.runtime import Image, NDArray, Network

from . import crops, geometry
from .line import SURE, Line, Place

_MIN_STEPS_PER_CHARACTER = 1.3  # with fewer, some were probably dropped
_NARROW_STEPS = 1.5  # for each character, with which 1.5 times as many are still too few
_MIN_DIGIT_PITCH = 2.5  # in steps
_STRETCH, _WIDE_STRETCH = 1.5, 2.5
_SAMPLE_ASPECT = 3
_MAX_PART = 0.6  # of a line; reading more than this saves too little
_SCORE_SLACK = 0.05
_LOOSE = 0.9  # a line that scores less may have parts of its neighbours in its box
_TRIM = 0.125  # of the box's height, from its top and from its foot
_REPEATED_DIGIT = re.compile(r"(\d)[., ]?\1")
_DIGITS = re.compile(r"\d\d")
_ZEROS_OR_OS = re.compile(r"(?<!\w)(?=[\d.,]*[oO])[\doO][\doO.,]+[\doO](?!\w)")
_MOST_A_CALL = 32
# Attention's cost grows with the square of the width, so a longer line is read in pieces.
_MAX_ASPECT = 60
_OVERLAP = 0.125


class Recogniser:
    def __init__(self, network: Network, height: int, characters: list[str]) -> None:
        self._network = network
        self._height = height
        self.characters = characters  # by class; CTC's blank is the first
        self.known = frozenset(characters)

    def read(self, page: Image, boxes: Sequence[NDArray]) -> list[Line]:
        return self.reconsider(page, self.skim(page, boxes))

    def reconsider(self, page: Image, lines: Sequence[Line]) -> list[Line]:
        """Read again the lines whose first reading shows one of the recogniser's usual faults."""
        unsure = [line for line in lines if 0 < line.score < _LOOSE and _is_long(line)]
        trimmed = self.skim(page, [geometry.trimmed(line.box, _TRIM) for line in unsure])
        lines = _improved(lines, unsure, trimmed)
        crowded = [line for line in lines if self._may_lack_characters(page, line)]
        lines = _improved(lines, crowded, self.skim(page, [e.box for e in crowded], _STRETCH))
        # Numbers in very narrow type need more still, and such a line may have read as nothing.
        narrow = [
            e
            for e in lines
            if self._steps(e) < _NARROW_STEPS * len(e.text) and _DIGITS.search(e.text)
        ]
        unread = [e for e in lines if not e.is_legible and geometry.aspect(e.box) > _SAMPLE_ASPECT]
        starts = [
            geometry.section(e.box, 0, _SAMPLE_ASPECT / geometry.aspect(e.box)) for e in unread
        ]
        samples = zip(unread, self.skim(page, starts, _WIDE_STRETCH), strict=True)
        narrow += [
            e
            for e, start in samples
            if start.score > _LOOSE and len(start.text) > 3 * _SAMPLE_ASPECT and e not in narrow
        ]
        lines = _improved(lines, narrow, self.skim(page, [e.box for e in narrow], _WIDE_STRETCH))
        return [self._with_zeros(page, line) for line in lines]

    def _steps(self, line: Line) -> float:
        return crops.natural_width(line.box, self._height) / crops.STEP

    def _may_lack_characters(self, page: Image, line: Line) -> bool:
        """CTC needs a blank step between equal characters, or it reads 4,222 as 4,22."""
        steps = self._steps(line)
        if steps < _MIN_STEPS_PER_CHARACTER * len(line.text):
            return True
        if not _has_crowded_digits(line, steps):
            return False
        start, end = _span_of_numbers(line)
        if line.score < SURE or end - start > _MAX_PART:
            return True
        # The numbers are a small part of the line, and a stretched reading of them may clear it.
        (part,) = self.skim(page, [geometry.section(line.box, start, end)], _STRETCH)
        read = "".join(place.character for place in line.places if start <= place.x <= end)
        return part.text.replace(" ", "") != read.replace(" ", "")

    def _with_zeros(self, page: Image, line: Line) -> Line:
        """Among words, 000000 is read as oooooo. With less around it, it is read as a number."""
        places, margin = list(line.places), 1 / geometry.aspect(line.box)
        for word in _ZEROS_OR_OS.finditer("".join(place.character[0] for place in places)):
            first, last = places[word.start()].x, places[word.end() - 1].x
            start, end = max(0, first - margin / 2), min(1, last + margin / 2)
            (alone,) = self.skim(page, [geometry.section(line.box, start, end)])
            if (number := re.sub("[oO]", "0", word[0])) in alone.text:
                for index, digit in enumerate(number, word.start()):
                    places[index] = places[index]._replace(character=digit)
        return replace(line, places=places)

    def skim(self, page: Image, boxes: Sequence[NDArray], stretch: float = 1) -> list[Line]:
        """Read each box once. A `stretch` below 1 is faster, and loses digits."""
        pieces = [_pieces(box) for box in boxes]
        by_width: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for number, each in enumerate(pieces):
            width = crops.standard_width(stretch * crops.natural_width(each[0], self._height))
            by_width[width] += [(number, piece) for piece in range(len(each))]

        steps: list[list[NDArray]] = [[] for _ in boxes]  # rows of (score, class)
        for width, waiting in by_width.items():
            for start in range(0, len(waiting), _MOST_A_CALL):
                batch = waiting[start : start + _MOST_A_CALL]
                pixels = [crops.cut(page, pieces[n][p], width, self._height) for n, p in batch]
                outputs = np.concatenate(self._network(np.stack(pixels)), axis=-1)
                for (number, _), output in zip(batch, outputs, strict=True):
                    steps[number].append(output)
        return [self._decode(_joined(each), box) for each, box in zip(steps, boxes, strict=True)]

    def _decode(self, steps: NDArray, box: NDArray) -> Line:
        """Decode CTC: a character lasts until the class changes, and blanks only separate them."""
        classes = steps[:, 1].astype(int)
        starts = np.flatnonzero(np.diff(classes, prepend=-1))
        middles = (starts + np.append(starts[1:], len(steps))) / 2 / len(steps)
        is_character = classes[starts] > 0
        texts = [self.characters[each] for each in classes[starts][is_character]]
        if not "".join(texts).strip():
            return Line((), 0.0, box)
        scores = np.maximum.reduceat(steps[:, 0], starts)[is_character]
        places = map(Place, texts, middles[is_character].tolist(), scores.tolist())
        return Line(list(places), float(scores.mean()), box)


def _is_long(line: Line) -> bool:
    return geometry.aspect(line.box) >= 3


def _span_of_numbers(line: Line) -> tuple[float, float]:
    """The part of the line that holds all its words with a digit, from a space to a space."""
    digits = [place.x for place in line.places if place.character.isdigit()]
    triples = zip(line.places, line.places[1:], line.places[2:], strict=False)
    cuts = [(before.x + after.x) / 2 for before, each, after in triples if each.character == " "]
    start = max((x for x in cuts if x < digits[0]), default=0.0)
    return start, min((x for x in cuts if x > digits[-1]), default=1.0)


def _has_crowded_digits(line: Line, steps: float) -> bool:
    pitches = [
        (b.x - a.x) * steps
        for a, b in pairwise(line.places)
        if a.character.isdigit() and b.character.isdigit()
    ]
    may_lack_digits = _REPEATED_DIGIT.search(line.text) or line.score < SURE
    return bool(pitches and may_lack_digits and min(pitches) < _MIN_DIGIT_PITCH)


def _improved(lines: Sequence[Line], old: Sequence[Line], new: Sequence[Line]) -> list[Line]:
    """A poor crop loses characters and invents few, so a longer reading may be less sure."""
    better = {}
    for first, second in zip(old, new, strict=True):
        gained = len(second.text.replace(" ", "")) - len(first.text.replace(" ", ""))
        is_same = second.text.replace(" ", "") == first.text.replace(" ", "")
        is_as_sure = second.score > first.score - _SCORE_SLACK * np.sign(gained)
        if second.is_legible and is_as_sure and not is_same:
            better[first] = replace(second, box=first.box)
    return [better.get(line, line) for line in lines]


def _pieces(box: NDArray) -> list[NDArray]:
    """Split a box into equal pieces, each of which shares _OVERLAP of its width with the next."""
    aspect = geometry.width(box) / max(1.0, geometry.height(box))
    count = max(1, math.ceil((aspect / _MAX_ASPECT - _OVERLAP) / (1 - _OVERLAP)))
    share = 1 / (count - (count - 1) * _OVERLAP)
    starts = [number * share * (1 - _OVERLAP) for number in range(count)]
    return [geometry.section(box, start, start + share) for start in starts]


def _joined(pieces: Sequence[NDArray]) -> NDArray:
    """Join neighbouring pieces where both read a blank, so that no character is lost or doubled."""
    steps = pieces[0]
    for piece in pieces[1:]:
        shared = round(len(piece) * _OVERLAP)
        blank = (steps[-shared:, 1] == 0) & (piece[:shared, 1] == 0)
        off_centre = np.abs(np.arange(shared) - shared / 2) / shared
        seam = int(np.argmax(np.convolve(blank, [1, 2, 1], "same") - 4 * off_centre))
        steps = np.concatenate([steps[: len(steps) - shared + seam], piece[seam:]])
    return steps
