"""Boxes: four corners as a (4, 2) array, clockwise from the text's top left."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from servekit.runtime import NDArray

# A box this much longer than it is thick tells which way its text runs.
ELONGATED = 1.5


def width(box: NDArray) -> float:
    return math.dist(*box[:2].tolist())


def height(box: NDArray) -> float:
    return math.dist(*box[::3].tolist())


def thickness(box: NDArray) -> float:
    return min(width(box), height(box))


def direction(box: NDArray) -> float:
    """Return the direction of the box's text, in radians clockwise from rightwards."""
    return math.atan2(box[1, 1] - box[0, 1], box[1, 0] - box[0, 0])


def turned(box: NDArray, quarters: int) -> NDArray:
    """Reorder the corners for text that is rotated clockwise by this many quarter turns."""
    return box[[(corner + quarters) % 4 for corner in range(4)]]


def facing(box: NDArray, angle: float) -> NDArray:
    """Reorder the corners so that the box's text runs as close to `angle` as it can."""
    return turned(box, round((angle - direction(box)) / (math.pi / 2)))


def rotation(angle: float) -> NDArray:
    """`points @ rotation(angle)` makes text that runs at `angle` level."""
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


def rectangle(centre: Sequence[float], long: float, tall: float, angle: float = 0) -> NDArray:
    corners = np.array([[-long, -tall], [long, -tall], [long, tall], [-long, tall]]) / 2
    box: NDArray = corners @ rotation(-angle) + centre
    return box


def section(box: NDArray, start: float, end: float) -> NDArray:
    """Return the part of the box between two fractions of its width."""
    top, bottom = box[1] - box[0], box[2] - box[3]
    return np.array(
        [box[0] + start * top, box[0] + end * top, box[3] + end * bottom, box[3] + start * bottom]
    )


def trimmed(box: NDArray, share: float) -> NDArray:
    """Cut this fraction of the box's height from both its top and its bottom."""
    return turned(section(turned(box, 1), share, 1 - share), -1)


def contains(box: NDArray, point: NDArray) -> bool:
    return cv2.pointPolygonTest(box.astype(np.float32), point.tolist(), False) > 0


def aspect(box: NDArray) -> float:
    return width(box) / max(1.0, height(box))


def bounds(box: NDArray, angle: float) -> NDArray:
    """Return left, top, right and bottom, on the page rotated so that text at `angle` is level."""
    xs, ys = map(sorted, (box @ rotation(angle)).T.tolist())
    # Midpoints of the sides, so that a slightly tilted long line is no taller for it.
    return np.array([xs[0], (ys[0] + ys[1]) / 2, xs[3], (ys[2] + ys[3]) / 2])


def from_bounds(sides: Sequence[float] | NDArray, angle: float) -> NDArray:
    """The inverse of `bounds`."""
    box: NDArray = np.asarray(sides)[[[0, 1], [2, 1], [2, 3], [0, 3]]] @ rotation(-angle)
    return box


def area(box: NDArray) -> float:
    return width(box) * height(box)


def main_axis(boxes: Sequence[NDArray]) -> float:
    """Return the slope of most of the text, in radians, between -45 and 135 degrees."""
    angles, weights = [], []
    for box in boxes:
        lying = box if width(box) >= height(box) else turned(box, 1)
        if width(lying) >= ELONGATED * height(lying) > 0:
            angles.append(direction(lying))
            weights.append(width(lying) / height(lying) - 1)
    if not angles:
        return 0.0
    # Doubling makes opposite directions equal. Lines far from the mean then lose their say.
    doubled = np.exp(2j * np.array(angles))
    mean = np.dot(weights, doubled)
    for reach in (math.pi / 2, math.pi / 16):
        near = np.abs(np.angle(doubled * np.conj(mean))) <= reach
        mean = np.dot(weights, doubled * near) if near.any() else mean
    return float((np.angle(mean) / 2 + math.pi / 4) % math.pi - math.pi / 4)
