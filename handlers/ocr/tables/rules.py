"""Finds a page's rules, and the edges of its shaded bands, which divide cells as rules do."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from servekit.runtime import Image, NDArray

from .. import geometry, ink
from .phrases import Bounds

_UNIT_PIXELS = 24
_MAX_PIXELS = 8e6
_EDGE_CONTRAST = 12  # of 255

# In units.
_MIN_ACROSS, _MIN_DOWN = 2.0, 1.2
_NEAR = 0.4  # two rules this close are one, or a double rule


@dataclass(frozen=True)
class Rules:
    across: NDArray  # left, top, right and bottom of each
    down: NDArray
    grids: Sequence[Bounds]  # of each set of connected rules that run both ways
    unit: float

    def divides(self, left: float, right: float, y: float) -> bool:
        x = self.down[:, ::2].mean(axis=1)
        return bool(
            ((left < x) & (x < right) & (self.down[:, 1] < y) & (y < self.down[:, 3])).any()
        )

    def dividing_rows(self, area: Bounds) -> list[float]:
        """The heights of the rules that cross most of an area."""
        return self._dividing(self.across, *area)

    def dividing_columns(self, area: Bounds) -> list[float]:
        return self._dividing(self.down[:, [1, 0, 3, 2]], area.top, area.left, *area[:1:-1])

    def _dividing(
        self, rules: NDArray, start: float, low: float, end: float, high: float
    ) -> list[float]:
        places, near = rules[:, 1::2].mean(axis=1), _NEAR * self.unit
        lengths = (np.minimum(rules[:, 2], end) - np.maximum(rules[:, 0], start)).clip(0)
        inside = np.sort(places[(low + near < places) & (places < high - near) & (lengths > 0)])
        found = []
        for group in np.split(inside, np.flatnonzero(np.diff(inside) > near) + 1):
            pieces = rules[np.isin(places, group)]
            points = np.linspace(start, end, 50)[:, None]
            if ((pieces[:, 0] <= points) & (points <= pieces[:, 2])).any(axis=1).mean() > 0.55:
                found.append(float(group.mean()))
        return found


def find_rules(
    image: Image, size: tuple[int, int], words: Sequence[NDArray], angle: float, unit: float
) -> Rules:
    corners = geometry.from_bounds([0, 0, *size], 0) @ geometry.rotation(angle)
    origin, extent = corners.min(axis=0), np.ptp(corners, axis=0)
    scale = min(_UNIT_PIXELS / unit, image.width / size[0], (_MAX_PIXELS / extent.prod()) ** 0.5)
    reduced = image.reduce(max(1, int(image.width / size[0] / scale))).convert("L")
    turn = geometry.rotation(angle).T * scale * np.divide(size, reduced.size)
    grey = cv2.warpAffine(
        np.asarray(reduced),
        np.column_stack([turn, -origin * scale]),
        np.ceil(extent * scale).astype(int).tolist(),
        borderMode=cv2.BORDER_REPLICATE,
    )
    is_text = np.zeros_like(grey)
    for box in words:
        points = (box @ geometry.rotation(angle) - origin) * scale
        cv2.fillConvexPoly(is_text, points.round().astype(np.int32), (1,))

    def edges(shape: tuple[int, int], length: tuple[int, int]) -> NDArray:
        change = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones(shape, np.uint8))
        is_edge = (change > _EDGE_CONTRAST).astype(np.uint8)
        return ink.runs(is_edge > cv2.dilate(is_text, np.ones((3, 3), np.uint8)), length)

    def parts(mask: NDArray) -> NDArray:
        stats = cv2.connectedComponentsWithStats(mask)[2][1:]
        found = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]]) / scale + np.tile(origin, 2)
        return np.asarray(found)

    across = edges((3, 1), (1, round(_MIN_ACROSS * unit * scale)))
    down = edges((1, 3), (round(_MIN_DOWN * unit * scale), 1))
    joined = cv2.morphologyEx(np.maximum(across, down), cv2.MORPH_CLOSE, np.ones((7, 7), np.uint8))
    grids = [Bounds(*each) for each in parts(joined).tolist()]
    return Rules(parts(across), parts(down), grids, unit)
