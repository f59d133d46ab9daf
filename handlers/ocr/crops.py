"""A box cut out of the page: level, at the recogniser's height, and no wider than it needs.

The recogniser's time goes with a crop's width. It takes one step each 8 pixels and needs about 1.5
steps a character, where most print gives it 2.5. So each line is squeezed by what its own strokes
allow: wide lettering by much, and condensed type hardly at all.
"""

import math

import cv2
import numpy as np

from servekit.runtime import Image, NDArray

from . import geometry
from .tiling import edge_colour

STEP = 8
_STEPS_PER_STROKE = 1.4
_MOST_SQUEEZED = 0.65
_WIDTHS_PER_DOUBLING = 8


def natural_width(box: NDArray, height: int) -> float:
    return height * geometry.width(box) / max(1.0, geometry.height(box))


def squeezed_width(page: Image, box: NDArray, height: int) -> float:
    natural = natural_width(box, height)
    strokes = _count_strokes(cut(page, box, max(STEP, round(natural)), height))
    return min(natural, max(_MOST_SQUEEZED * natural, STEP * (_STEPS_PER_STROKE * strokes + 1)))


def standard_width(width: float) -> int:
    """Crops are stretched to one of a few widths, so that they batch with no padding."""
    doublings = math.log2(max(width, 3 * STEP))
    rounded: float = 2 ** (round(doublings * _WIDTHS_PER_DOUBLING) / _WIDTHS_PER_DOUBLING)
    return STEP * round(rounded / STEP)


def cut(page: Image, box: NDArray, width: int, height: int) -> NDArray:
    """uint8 RGB of shape (height, width, 3)."""
    size = np.array(page.size)
    start = np.clip(np.floor(box.min(axis=0)) - 2, 0, size - 1).astype(int)
    end = np.clip(np.ceil(box.max(axis=0)) + 2, start + 1, size).astype(int)
    # A warp skips pixels, so large text is first shrunk by averaging.
    factor = max(1, int(min(geometry.height(box) / height, geometry.width(box) / width)))
    region = np.asarray(page.reduce(factor, (*start.tolist(), *end.tolist())))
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
        flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP,
        borderMode=border,
        borderValue=edge_colour(region).tolist() if overhangs else (0, 0, 0),
    )


def _count_strokes(crop: NDArray) -> float:
    """How many a line along the middle crosses, for dark text or light, on any shade."""
    rows = crop[len(crop) * 3 // 8 : len(crop) * 2 // 3 : 2]
    grey = cv2.blur(cv2.cvtColor(rows, cv2.COLOR_RGB2GRAY).astype(np.float32), (3, 1))
    relief = grey - cv2.blur(grey, (15, 1))
    is_light = relief[np.abs(relief) > 0.1 * grey.std()] > 0
    return np.count_nonzero(is_light[1:] != is_light[:-1]) / 2 / len(rows)
