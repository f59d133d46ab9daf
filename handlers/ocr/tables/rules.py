"""Finds a page's rules, solid or dotted, and the edges of its shading, which divide cells alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from servekit.runtime import Image, NDArray

from .. import geometry, ink
from ..line import Word
from .bounds import Bounds

_UNIT_PIXELS = 24
_MAX_PIXELS = 8e6
_EDGE_CONTRAST = 12  # of 255

# In units.
_MIN_ACROSS, _MIN_DOWN, _MIN_DOTTED = 1.5, 0.9, 4
_MAX_DOT_GAP, _MAX_DOTTED_THICKNESS = 0.35, 0.45
_NEAR = 0.4  # two rules this close are one, or a double rule


class Rule(NamedTuple):
    """All the pieces of rule that lie on one line."""

    place: float
    pieces: list[tuple[float, float]]  # in order, and apart

    def cover(self, start: float, end: float) -> float:
        """The share of a stretch that the rule runs along."""
        lengths = (max(0, min(b, end) - max(a, start)) for a, b in self.pieces)
        return sum(lengths) / max(1e-6, end - start)

    def piece_at(self, place: float) -> tuple[float, float] | None:
        return next(((a, b) for a, b in self.pieces if a <= place <= b), None)


@dataclass(frozen=True)
class Rules:
    across: NDArray  # left, top, right and bottom of each piece
    down: NDArray
    grids: Sequence[Bounds]  # of each set of connected rules
    unit: float

    def divides(self, left: float, right: float, y: float) -> bool:
        x = self.down[:, ::2].mean(axis=1)
        return bool(
            ((left < x) & (x < right) & (self.down[:, 1] < y) & (y < self.down[:, 3])).any()
        )

    def across_within(self, area: Bounds) -> list[Rule]:
        return self._within(self.across, *area)

    def down_within(self, area: Bounds) -> list[Rule]:
        return self._within(self.down[:, [1, 0, 3, 2]], area.top, area.left, *area[:1:-1])

    def _within(
        self, pieces: NDArray, start: float, low: float, end: float, high: float
    ) -> list[Rule]:
        places, near = pieces[:, 1::2].mean(axis=1), _NEAR * self.unit
        is_inside = (low < places) & (places < high) & (pieces[:, 0] < end) & (pieces[:, 2] > start)
        order = np.flatnonzero(is_inside)[places[is_inside].argsort()]
        rules = []
        for group in np.split(order, np.flatnonzero(np.diff(places[order]) > near) + 1):
            joined: list[tuple[float, float]] = []
            for a, b in sorted(pieces[group, ::2].tolist()):
                if joined and a < joined[-1][1] + near / 2:
                    a, b = joined[-1][0], max(b, joined.pop()[1])
                joined.append((a, b))
            rules += [Rule(float(places[group].mean()), joined)] if joined else []
        return rules


def find_rules(
    image: Image, size: tuple[int, int], words: Sequence[Word], angle: float, unit: float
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
    is_text, typed, pixels = np.zeros_like(grey), np.zeros_like(grey), unit * scale
    for word in words:
        points = ((word.box @ geometry.rotation(angle) - origin) * scale).round().astype(np.int32)
        (left, top), (right, bottom) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
        if word.is_rule:
            cv2.line(typed, (left, (top + bottom) // 2), (right, (top + bottom) // 2), (1,), 2)
        elif not word.size:  # a PDF's own text is not in the image
            cv2.fillConvexPoly(is_text, points, (1,))
    is_text = cv2.dilate(is_text, np.ones((3, 3), np.uint8))

    def edges(axis: int, least: float) -> NDArray:
        def along(units: float) -> tuple[int, int]:
            return (1, round(units * pixels) | 1) if axis else (round(units * pixels) | 1, 1)

        change = cv2.morphologyEx(
            grey, cv2.MORPH_GRADIENT, np.ones((3, 1) if axis else (1, 3), np.uint8)
        )
        is_any_edge = (change > _EDGE_CONTRAST).astype(np.uint8)
        is_edge = (is_any_edge > is_text).astype(np.uint8)
        # A word's box may take in a stretch of the rule beside it.
        solid = cv2.morphologyEx(
            ink.runs(is_edge, along(least)), cv2.MORPH_CLOSE, np.ones(along(3), np.uint8)
        )
        joined = cv2.morphologyEx(is_edge, cv2.MORPH_CLOSE, np.ones(along(_MAX_DOT_GAP), np.uint8))
        dotted = ink.runs(joined, along(_MIN_DOTTED if axis else _MIN_DOTTED / 2))
        # A photo or unread text is thicker than a rule.
        _, labels, stats, _ = cv2.connectedComponentsWithStats(dotted)
        is_rule = stats[:, 4] < _MAX_DOTTED_THICKNESS * pixels * stats[:, 3 - axis]
        is_rule &= np.bincount(labels[solid > 0], minlength=len(stats)) < stats[:, 4] / 2
        is_dotted = is_rule.take(np.asarray(labels, int)) & (dotted > 0)
        return np.maximum(ink.runs((solid > 0) & (is_any_edge > 0), along(least)), is_dotted)

    def parts(mask: NDArray) -> NDArray:
        stats = cv2.connectedComponentsWithStats(mask)[2][1:]
        found = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]]) / scale + np.tile(origin, 2)
        return np.asarray(found)

    across, down = np.maximum(edges(1, _MIN_ACROSS), typed), edges(0, _MIN_DOWN)
    reach = np.ones([round(_NEAR * pixels) | 1] * 2, np.uint8)
    joined = cv2.morphologyEx(np.maximum(across, down), cv2.MORPH_CLOSE, reach)
    return Rules(parts(across), parts(down), [Bounds(*e) for e in parts(joined).tolist()], unit)
