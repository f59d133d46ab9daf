"""Which way the page's text runs, and that of any line which stands apart from it."""

import math
from collections.abc import Sequence

from servekit.runtime import Image, NDArray

from . import geometry
from .line import Line
from .recognition import Recogniser

_SURE = 0.97  # the recogniser gives upside-down text about 0.8
_SAMPLES = 4
_SAMPLE_ASPECT = 10
_UPRIGHT_BIAS = 0.03  # most pages are upright, and 1001 reads well both ways


def read_oriented(
    recogniser: Recogniser, page: Image, boxes: Sequence[NDArray]
) -> tuple[list[Line], float]:
    """The lines, and the angle at which the page's text runs."""
    angle = geometry.main_axis(boxes)
    boxes = [_aligned(box, angle) for box in boxes]
    along = sorted((box for box in boxes if not _stands(box)), key=_aspect, reverse=True)
    samples = [_sample(box) for box in along[:_SAMPLES]]

    level = abs(angle) < math.pi / 4
    # On a level page, the reading that is needed anyway usually settles it.
    lines = recogniser.skim(page, along[:_SAMPLES] if level else samples)
    score = _score(lines)
    # A lone 7 makes a better L upside down.
    if not level or (score < _SURE and sum(map(_aspect, along)) >= 2):
        flipped = _score(recogniser.skim(page, [geometry.turned(box, 2) for box in samples]))
        if flipped > score + _UPRIGHT_BIAS * level:
            angle, level = angle + math.pi, False
            boxes, along = ([geometry.turned(box, 2) for box in each] for each in (boxes, along))
    lines = lines if level else []
    lines += recogniser.skim(page, along[len(lines) :])
    lines = [_or_upside_down(recogniser, page, line) for line in recogniser.reconsider(page, lines)]
    return lines + [_read_standing(recogniser, page, b) for b in boxes if _stands(b)], angle


def _aligned(box: NDArray, angle: float) -> NDArray:
    box = geometry.facing(box, angle)
    if 1 / geometry.ELONGATED < _aspect(box) < geometry.ELONGATED:  # its own slope is chance
        return geometry.rectangle(
            box.mean(axis=0), geometry.width(box), geometry.height(box), angle
        )
    return box


def _aspect(box: NDArray) -> float:
    return geometry.width(box) / geometry.height(box)


def _sample(box: NDArray) -> NDArray:
    return geometry.section(box, 0, min(1, _SAMPLE_ASPECT / _aspect(box)))


def _stands(box: NDArray) -> bool:
    return _aspect(box) <= 1 / geometry.ELONGATED


def _score(lines: Sequence[Line]) -> float:
    """Upside-down text also loses most of its characters, so a line of few counts for less."""
    worth = [line.score * min(1, len(line.text) / (0.6 * _aspect(line.box))) for line in lines]
    return sum(worth) / len(worth) if worth else 1.0


def _or_upside_down(recogniser: Recogniser, page: Image, line: Line) -> Line:
    if _score([line]) > 0.8 or _aspect(line.box) < 3:
        return line
    flipped = geometry.turned(line.box, 2)
    if _score(recogniser.skim(page, [_sample(flipped)])) < 0.93:
        return line
    return recogniser.read(page, [flipped])[0]


def _read_standing(recogniser: Recogniser, page: Image, box: NDArray) -> Line:
    """One narrow character, a label that is turned either way, or vertical Chinese or Japanese."""
    turns = (0, 3, 1) if _aspect(box) > 1 / 3 else (3, 1)
    readings = []
    for quarters in turns:
        readings += recogniser.skim(page, [geometry.turned(box, quarters)])
        if readings[-1].score >= _SURE and _score(readings[-1:]) >= _SURE:
            break
    return max(readings, key=lambda line: _score([line]) + _UPRIGHT_BIAS * (line is readings[0]))
