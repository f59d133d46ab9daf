"""Takes dotted leaders and a watermark off a page, since both change the numbers beside them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import cv2
import numpy as np
from PIL.Image import fromarray

from servekit.runtime import Image, NDArray

from . import geometry
from .leaders import find_leaders
from .line import Line
from .watermarks import find_watermark

_LINE_HEIGHT = 24  # pixels; a page of larger print is reduced
_MAX_PIXELS = 40e6  # a larger page is left as it is, since cleaning copies it


class Cleaned(NamedTuple):
    page: Image
    watermark: list[Line]


def cleaned(
    page: Image, boxes: Sequence[NDArray], read: Callable[[Image], list[Line]]
) -> Cleaned | None:
    """`boxes` are the detected lines, and `read` reads very large ones. Returns None for a page
    with nothing to take off."""
    if not boxes or page.width * page.height > _MAX_PIXELS:
        return None
    height = median(map(geometry.thickness, boxes))
    factor = max(1, int(height / _LINE_HEIGHT))
    grey, height = np.asarray(page.reduce(factor).convert("L")), height / factor
    if abs(geometry.main_axis(boxes) - math.pi / 2) < math.pi / 4:
        leaders = find_leaders(np.ascontiguousarray(grey.T), height)
        leaders = None if leaders is None else leaders.T
    else:
        leaders = find_leaders(grey, height)
    watermark = find_watermark(grey, height, [each / factor for each in boxes], read)
    if leaders is None and not watermark:
        return None

    pixels = np.array(page)

    def enlarged(mask: NDArray) -> NDArray:
        whole = cv2.resize(mask, None, fx=factor, fy=factor, interpolation=cv2.INTER_NEAREST)
        return whole[: page.height, : page.width] > 0

    if leaders is not None:
        paper = cv2.medianBlur(np.asarray(page.reduce(4 * factor)), 15)
        rows, columns = np.nonzero(enlarged(np.ascontiguousarray(leaders)))
        pixels[rows, columns] = paper[rows // (4 * factor), columns // (4 * factor)]
    if watermark:  # its shade becomes the paper's, and the darker text stays
        within = enlarged(cv2.dilate(watermark.mask, np.ones((7, 7), np.uint8)))
        shades = cv2.cvtColor(pixels[within][None], cv2.COLOR_RGB2GRAY)[0]
        pixels[within] = np.interp(shades, [0, 0.95 * watermark.shade], [0, watermark.paper])[
            :, None
        ]
    words = [replace(each, box=each.box * factor) for each in watermark.lines] if watermark else []
    return Cleaned(fromarray(pixels), words)
