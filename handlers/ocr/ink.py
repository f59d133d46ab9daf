"""Finds marks: the connected spots of ink in an image, dark on light or light on dark."""

from dataclasses import dataclass

import cv2
import numpy as np

from servekit.runtime import NDArray

_MIN_CONTRAST = 40  # of 255


@dataclass(frozen=True)
class Marks:
    labels: NDArray  # for each pixel, 0 or its mark's index plus 1
    bounds: NDArray  # left, top, right and bottom of each mark
    areas: NDArray

    @property
    def widths(self) -> NDArray:
        return self.bounds[:, 2] - self.bounds[:, 0]

    @property
    def heights(self) -> NDArray:
        return self.bounds[:, 3] - self.bounds[:, 1]

    @property
    def centres(self) -> NDArray:
        return np.asarray((self.bounds[:, :2] + self.bounds[:, 2:]) / 2)


def contrast_with_paper(grey: NDArray, line_height: float) -> NDArray:
    """Return each pixel's difference from the background shade around it."""
    step = max(1, int(line_height / 6))
    paper = cv2.medianBlur(np.ascontiguousarray(grey[::step, ::step]), 15)
    contrast: NDArray = cv2.absdiff(grey, cv2.resize(paper, grey.shape[::-1]))
    return contrast


def quantile(grey: NDArray, share: float, mask: NDArray | None = None) -> int:
    """Return the shade that this share of the uint8 pixels don't exceed. Counting beats sorting."""
    counts = cv2.calcHist([grey], [0], mask, [256], [0, 256]).cumsum(dtype=float)
    return int(np.searchsorted(counts, share * counts[-1]))


def find_marks(contrast: NDArray, threshold: float) -> Marks:
    is_ink = (contrast > max(threshold, _MIN_CONTRAST)).astype(np.uint8)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(is_ink)
    corners, sizes = stats[1:, :2], stats[1:, 2:4]
    return Marks(labels, np.hstack([corners, corners + sizes]), stats[1:, 4])


def runs(is_ink: NDArray, shape: tuple[int, int]) -> NDArray:
    """Keep only the ink that fills a rectangle of this height and width, as a rule does."""
    kernel = np.ones([side | 1 for side in shape], np.uint8)
    found: NDArray = cv2.morphologyEx(
        is_ink.astype(np.uint8), cv2.MORPH_OPEN, kernel, borderValue=(0,)
    )
    return found
