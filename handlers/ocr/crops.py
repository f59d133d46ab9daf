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


def cut_grey(page: Image, box: NDArray, width: int, height: int) -> NDArray:
    """A quicker cut for finding ink, of shape (height, width)."""
    return _cut(page, box, width, height, "L", cv2.INTER_LINEAR)


def _cut(page: Image, box: NDArray, width: int, height: int, mode: str, method: int) -> NDArray:
    size = np.array(page.size)
    start = np.clip(np.floor(box.min(axis=0)) - 2, 0, size - 1).astype(int)
    end = np.clip(np.ceil(box.max(axis=0)) + 2, start + 1, size).astype(int)
    # A warp skips pixels, so large text is first shrunk by averaging.
    factor = max(1, int(min(geometry.height(box) / height, geometry.width(box) / width)))
    part = page.reduce(factor, (*start.tolist(), *end.tolist()))
    region = np.asarray(part if part.mode == mode else part.convert(mode))
    # Repeating the page's edge would smear a line that has no margin, and make a comma of its dot.
    overhangs = (box < 0).any() or (box > size).any()
    border = cv2.BORDER_CONSTANT if overhangs else cv2.BORDER_REPLICATE

    corners = (box - start) / factor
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
