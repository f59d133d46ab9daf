"""Finds the direction of the page's text, and of any line that runs another way."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from servekit.runtime import Image, NDArray

from . import geometry
from .layout import are_labels
from .line import SIDEWAYS_MAJORITY, SURE, Line
from .recognition import Recogniser

_QUARTER = math.pi / 2
_LONG = 2.0  # a shorter box may hold one character, and then says nothing about its direction
_FIRST_LINES = 8
_SAMPLES, _MAX_SAMPLES = 4, 16
_CLEAR = 0.9
_SAMPLE_ASPECT = 10
_UPRIGHT_BIAS = 0.03  # most pages are upright, and 1001 reads well both ways


class _Direction(NamedTuple):
    """The lines that run in one direction."""

    angle: float
    lines: list[Line]

    @property
    def legible(self) -> list[Line]:
        return [line for line in self.lines if line.is_legible]


def read_oriented(
    recogniser: Recogniser, page: Image, boxes: Sequence[NDArray]
) -> tuple[list[Line], float]:
    """Read the boxes. Return the lines, and the angle at which the page's text runs."""
    long = [box for box in boxes if not 1 / _LONG < geometry.aspect(box) < _LONG]
    short = [box for box in boxes if 1 / _LONG < geometry.aspect(box) < _LONG]
    slope = (geometry.main_axis(long) + _QUARTER / 2) % _QUARTER - _QUARTER / 2
    main = _read_direction(recogniser, page, long, slope)
    other = _read_direction(recogniser, page, long, slope + _QUARTER)
    if _is_on_its_side(recogniser, page, main, other, short):
        main, other = other, main
    short += [line.box for line in other.lines if not line.is_legible]

    angle = main.angle if main.legible else _angle_of_short_boxes(recogniser, page, short, slope)
    upright = recogniser.read(page, [_aligned(box, angle) for box in short])
    crosswise = [_or_sideways(recogniser, page, line, bool(other.legible)) for line in upright]
    return main.lines + other.legible + crosswise, angle


def _read_direction(
    recogniser: Recogniser, page: Image, boxes: Sequence[NDArray], angle: float
) -> _Direction:
    """Read the boxes that lie along `angle`, upright or upside down, whichever reads better."""
    facing = (geometry.facing(box, angle) for box in boxes)
    along = sorted((b for b in facing if geometry.aspect(b) > 1), key=geometry.aspect, reverse=True)
    # On a level page, the reading that is needed anyway usually settles it.
    lines = recogniser.skim(page, along[:_FIRST_LINES]) if _is_level(angle) else []
    is_upright = bool(lines) and median(_score([line]) for line in lines) >= SURE
    if not is_upright and _is_upside_down(recogniser, page, along, angle):
        angle, along, lines = angle + math.pi, [geometry.turned(box, 2) for box in along], []
    lines += recogniser.skim(page, along[len(lines) :])
    lines = [_or_upside_down(recogniser, page, line) for line in lines]
    return _Direction(angle, recogniser.reconsider(page, lines))


def _is_level(angle: float) -> bool:
    return abs(angle) < _QUARTER / 2


def _is_upside_down(
    recogniser: Recogniser, page: Image, boxes: Sequence[NDArray], angle: float
) -> bool:
    """Compare the longest lines both ways up, a few at a time, until one way reads clearly."""
    bias = _UPRIGHT_BIAS if _is_level(angle) else 0
    upright: list[Line] = []
    flipped: list[Line] = []
    for start in range(0, min(len(boxes), _MAX_SAMPLES), _SAMPLES):
        samples = [_sample(box) for box in boxes[start : start + _SAMPLES]]
        upright += recogniser.skim(page, samples)
        flipped += recogniser.skim(page, [geometry.turned(box, 2) for box in samples])
        if max(_score(upright), _score(flipped)) >= _CLEAR:
            break
    # An unknown script reads as nothing upright, and as fair nonsense upside down.
    as_is, turned = (sum(_score([line]) ** 8 for line in each) for each in (upright, flipped))
    is_readable = any(e.is_legible and (not bias or _score([e]) >= _CLEAR) for e in flipped)
    return is_readable and turned > as_is * (1 + 8 * bias)


def _is_on_its_side(
    recogniser: Recogniser,
    page: Image,
    level: _Direction,
    sideways: _Direction,
    short: Sequence[NDArray],
) -> bool:
    """Count lines whatever their length, so that a long note in the margin can't turn the page,
    nor a table's sideways headings. A sample of the short boxes votes for them all."""
    if not sideways.legible or (level.legible and are_labels(sideways.legible, level.angle)):
        return False
    sample = short[:: max(1, len(short) // _MAX_SAMPLES)]

    def votes(direction: _Direction) -> float:
        lines = recogniser.skim(page, [_aligned(box, direction.angle) for box in sample])
        clear = sum(line.is_legible and line.score >= SURE for line in lines)
        return len(direction.legible) + clear * len(short) / max(1, len(sample))

    if len(sideways.legible) + len(short) <= SIDEWAYS_MAJORITY * len(level.legible):
        return False
    return votes(sideways) > SIDEWAYS_MAJORITY * votes(level)


def _angle_of_short_boxes(
    recogniser: Recogniser, page: Image, boxes: Sequence[NDArray], slope: float
) -> float:
    """Find the angle of a page with no long line: upright, unless a turn reads clearly better."""
    samples = sorted(boxes, key=geometry.thickness)[-_SAMPLES:]
    best, best_score = slope, -1.0
    for angle in (slope + quarters * _QUARTER for quarters in range(4)):
        lines = recogniser.skim(page, [_aligned(box, angle) for box in samples])
        # A lone 7 makes a good L upside down.
        if angle == slope or any(line.is_legible for line in lines):
            score = _score(lines) + _UPRIGHT_BIAS * (angle == slope)
            if score > best_score:
                best, best_score = angle, score
        if best_score >= SURE + _UPRIGHT_BIAS:
            break
    return best


def _aligned(box: NDArray, angle: float) -> NDArray:
    """Align a short box with `angle`. Its own slope is unreliable: a 7 leans, and reads as 1."""
    box = geometry.facing(box, angle)
    if not 1 / _LONG < geometry.aspect(box) < geometry.ELONGATED:
        return box
    return geometry.rectangle(box.mean(axis=0), geometry.width(box), geometry.height(box), angle)


def _sample(box: NDArray) -> NDArray:
    return geometry.section(box, 0, min(1, _SAMPLE_ASPECT / geometry.aspect(box)))


def _score(lines: Sequence[Line]) -> float:
    """Score a reading. Upside-down text loses most of its characters, so short lines count less."""
    worth = [e.score * min(1, len(e.text) / (0.6 * geometry.aspect(e.box))) for e in lines]
    return sum(worth) / len(worth) if worth else 1.0


def _or_upside_down(recogniser: Recogniser, page: Image, line: Line) -> Line:
    if _score([line]) > 0.8 or geometry.aspect(line.box) < 3:
        return line
    flipped = geometry.turned(line.box, 2)
    if _score(recogniser.skim(page, [_sample(flipped)])) < 0.93:
        return line
    return recogniser.skim(page, [flipped])[0]


def _or_sideways(recogniser: Recogniser, page: Image, line: Line, has_sideways: bool) -> Line:
    """Try a tall box sideways too: it holds one narrow character, or a short rotated label."""
    aspect = geometry.aspect(line.box)
    widest = 1.1 if has_sideways else 1 / geometry.ELONGATED
    if aspect > widest or (line.score >= SURE and aspect > 1 / 3):
        return line
    turned = recogniser.skim(page, [geometry.turned(line.box, quarters) for quarters in (3, 1)])
    best = max(turned, key=lambda each: _score([each]))
    return best if best.is_legible and best.score > line.score + _UPRIGHT_BIAS else line
