"""Finds dotted leaders, whose last dot the recogniser would take for a decimal point."""

from collections.abc import Iterator
from itertools import groupby

import cv2
import numpy as np

from servekit.runtime import NDArray

from . import ink

MIN_DOTS = 4  # three are an ellipsis

# In line heights.
_MAX_DOT = 0.2
_MAX_PITCH = 1.0
_MAX_REACH = 2.5
_CLEARANCE = 0.3  # above and below each dot, which a matrix printer's dots don't have


def find_leaders(grey: NDArray, height: float) -> NDArray | None:
    """Return a mask of the leaders that run across the image, if it has any."""
    contrast = ink.contrast_with_paper(grey, height)
    marks = ink.find_marks(contrast, 0)
    is_small = np.maximum(marks.widths, marks.heights) <= max(3, _MAX_DOT * height)
    if np.count_nonzero(is_small) < MIN_DOTS:
        return None
    sums = cv2.integral((marks.labels > 0).astype(np.uint8))

    def ink_within(left: NDArray, top: NDArray, right: NDArray, bottom: NDArray) -> NDArray:
        top, bottom = top.clip(0), bottom.clip(max=len(grey))
        within: NDArray = (
            sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
        )
        return within

    left, top, right, bottom = marks.bounds.T
    reach = round(_CLEARANCE * height)
    is_alone = ink_within(left, top - reach, right, bottom + reach) == marks.areas
    dots, found = np.flatnonzero(is_small & is_alone), []
    for row in _in_rows(dots, marks.centres[dots], height):
        before, after = row[:-1], row[1:]
        pitches = np.diff(marks.centres[row, 0])
        is_clear = (
            ink_within(
                right[before],
                top[before] - reach,
                np.maximum(left[after], right[before]),
                bottom[before],
            )
            == 0
        )
        usual = np.median(pitches)
        is_link = is_clear & (np.abs(pitches - usual) <= 0.15 * usual + 1)
        for is_linked, links in groupby(range(len(pitches)), is_link.__getitem__):
            if is_linked and len(own := list(links)) >= MIN_DOTS - 1:
                run = row[own[0] : own[-1] + 2]
                found += run.tolist() * _meets_text(marks, run, height)
    if not found:
        return None
    mask = np.zeros_like(grey)
    for x, y, end_x, end_y in marks.bounds[found].tolist():
        mask[max(0, y - 1) : end_y + 1, max(0, x - 1) : end_x + 1] = 1
    return mask


def _meets_text(marks: ink.Marks, run: NDArray, height: float) -> bool:
    """Whether a letter stands on the dots' line, near one of their ends. A dotted rule has none."""
    left, top, right, bottom = marks.bounds[
        (marks.heights > 0.3 * height) & (marks.heights < height)
    ].T
    (start, y), (end, end_y) = marks.centres[run[[0, -1]]]
    gaps = np.array([start - right, left - end])
    ys = np.array([[y], [end_y]])
    return bool(((gaps > 0) & (gaps < _MAX_REACH * height) & (top < ys) & (ys < bottom + 1)).any())


def _in_rows(dots: NDArray, centres: NDArray, height: float) -> Iterator[NDArray]:
    """Chain each dot to the last one to its left that is level with it."""
    rows: list[list[int]] = []
    ends: dict[int, tuple[float, list[int]]] = {}  # each row by the height of its last dot
    for (x, y), dot in sorted(zip(centres.tolist(), dots.tolist(), strict=True)):
        levels = (round(y) + step for step in (0, -1, 1))
        level = next(
            (e for e in levels if e in ends and x - ends[e][0] <= _MAX_PITCH * height), None
        )
        if level is None:
            rows.append(row := [])
        else:
            row = ends.pop(level)[1]
        row.append(dot)
        ends[round(y)] = x, row
    return (np.array(row) for row in rows if len(row) >= MIN_DOTS)
