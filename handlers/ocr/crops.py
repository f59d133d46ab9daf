"""Cuts a box out of the page, levelled and scaled to the recogniser's height."""

import math

import cv2
import numpy as np

from servekit.runtime import Image, NDArray

from . import geometry
from .tiling import edge_colour

STEP = 8  # the recogniser gives one CTC step for this many pixels
_WIDTHS_PER_DOUBLING = 8


def natural_width(box: NDArray, height: int) -> float:
    return height * geometry.width(box) / max(1.0, geometry.height(box))


def standard_width(width: float) -> int:
    """Crops are stretched to one of a few widths, so that they batch with no padding."""
    doublings = math.log2(max(width, 3 * STEP))
    rounded: float = 2 ** (round(doublings * _WIDTHS_PER_DOUBLING) / _WIDTHS_PER_DOUBLING)
    return STEP * round(rounded / STEP)


def cut(page: Image, box: NDArray, width: int, height: int) -> NDArray:
    """Return the box's pixels as uint8 RGB of shape (height, width, 3)."""
    return _cut(page, box, width, height, "RGB", cv2.INTER_CUBIC)


def cut_grey(page: Image, box: NDArray, width: int, height: int, is_sharp: bool = False) -> NDArray:
    """A quicker cut for finding ink, of shape (height, width)."""
    return _cut(page, box, width, height, "L", cv2.INTER_CUBIC if is_sharp else cv2.INTER_LINEAR)


def _cut(page: Image, box: NDArray, width: int, height: int, mode: str, method: int) -> NDArray:
    xs, ys = box.T.tolist()
    (left, right), (top, bottom) = _span(xs, page.width), _span(ys, page.height)
    # A warp skips pixels, so large text is first shrunk by averaging.
    factor = max(1, int(min(geometry.height(box) / height, geometry.width(box) / width)))
    part = page.reduce(factor, (left, top, right, bottom))
    region = np.asarray(part if part.mode == mode else part.convert(mode))
    # Repeating the page's edge would smear a line that has no margin, and make a comma of its dot.
    overhangs = min(*xs, *ys) < 0 or max(xs) > page.width or max(ys) > page.height
    border = cv2.BORDER_CONSTANT if overhangs else cv2.BORDER_REPLICATE

    corners = (box - (left, top)) / factor
    across, down = (corners[1] - corners[0]) / width, (corners[3] - corners[0]) / height
    origin = corners[0] + (across + down) / 2 - 0.5  # OpenCV counts from pixels' centres
    return cv2.warpAffine(
        region,
        np.column_stack([across, down, origin]),
        (width, height),
        flags=method | cv2.WARP_INVERSE_MAP,
        borderMode=border,
        borderValue=edge_colour(region).tolist() if overhangs else (0, 0, 0),
    )


def _span(places: list[float], length: int) -> tuple[int, int]:
    """The pixels of one axis that a warp reads. There is always at least one."""
    start = min(max(0, math.floor(min(places)) - 2), length - 1)
    return start, min(max(start + 1, math.ceil(max(places)) + 2), length)
