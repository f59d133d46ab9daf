"""Finds a watermark: large, pale words of one shade, under smaller text."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL.Image import fromarray

from servekit.runtime import Image, NDArray

from . import geometry, ink
from .line import Line

_MIN_LETTER = 1.8  # in line heights
_PALEST, _DARKEST = 0.96, 0.4  # shares of the paper's brightness
_MIN_PAPER = 200
_MIN_SCORE = 0.9
_MAX_FILL = 0.8  # of a letter's bounding rectangle. A shaded cell fills all of it.
_NEIGHBOURS = np.ones((3, 3), np.uint8)


class Watermark(NamedTuple):
    mask: NDArray  # 255 or 0
    shade: int
    paper: int
    lines: list[Line]


def find_watermark(
    grey: NDArray, height: float, boxes: Sequence[NDArray], read: Callable[[Image], list[Line]]
) -> Watermark | None:
    """`boxes` are the page's detected lines, and `height` their usual one."""
    paper = ink.quantile(grey, 0.6)
    # The edges of dark letters are pale too, but only for a pixel.
    is_pale = cv2.inRange(grey, np.array(_DARKEST * paper), np.array(_PALEST * paper))
    inner = cv2.erode(is_pale, _NEIGHBOURS)
    if paper < _MIN_PAPER or not height**2 / 2 < cv2.countNonZero(inner) < grey.size / 3:
        return None
    shade = int(cv2.calcHist([grey], [0], inner, [256], [0, 256]).argmax())
    slack = (paper - shade) / 3 + 2
    is_even = cv2.inRange(grey, np.array(shade - slack), np.array(shade + slack))
    is_even = cv2.morphologyEx(is_even, cv2.MORPH_OPEN, np.ones((2, 2), np.uint8))
    # Text that crosses a stroke must not cut it in two.
    bridged = cv2.morphologyEx(
        is_even, cv2.MORPH_CLOSE, np.ones([round(height / 3) | 1] * 2, np.uint8)
    )
    marks = ink.find_marks(np.where(grey < shade + slack, bridged, 0), 0)
    is_large = np.maximum(marks.widths, marks.heights) > _MIN_LETTER * height * 0.7
    is_large &= np.minimum(marks.widths, marks.heights) < 20 * height
    if np.count_nonzero(is_large & (marks.areas < _MAX_FILL * marks.widths * marks.heights)) < 2:
        return None
    mask = 255 * np.append(False, is_large).astype(np.uint8)[marks.labels]
    small = _filled(grey, [e for e in boxes if geometry.thickness(e) < _MIN_LETTER * height])
    is_crossing = (cv2.dilate(mask, _NEIGHBOURS) > 0) & small & (grey < 0.6 * shade)
    if np.count_nonzero(is_crossing) < height / 2:
        return None
    lines = [
        line
        for line in read(fromarray(255 - mask).convert("RGB"))
        if len(line.text) > 2
        and line.score > _MIN_SCORE
        and geometry.height(line.box) > 1.4 * _MIN_LETTER * height
        and np.count_nonzero(is_crossing & _filled(grey, [line.box])) > height / 4
    ]
    if not lines:
        return None
    within = _filled(
        grey, [geometry.section(geometry.trimmed(e.box, -0.1), -0.1, 1.1) for e in lines]
    )
    return Watermark(mask * within, shade, paper, lines)


def _filled(like: NDArray, boxes: Sequence[NDArray]) -> NDArray:
    mask = np.zeros_like(like)
    for box in boxes:
        cv2.fillConvexPoly(mask, box.round().astype(np.int32), (1,))
    return mask > 0
