"""Boxes: four corners as a (4, 2) array, clockwise from the text's top left."""

import math
from collections.abc import Sequence

import numpy as np

from servekit.runtime import NDArray

# A box this much longer than it is thick tells which way its text runs.
ELONGATED = 1.5


def width(box: NDArray) -> float:
    return math.dist(box[0], box[1])


def height(box: NDArray) -> float:
    return math.dist(box[0], box[3])


def thickness(box: NDArray) -> float:
    return min(width(box), height(box))


def direction(box: NDArray) -> float:
    """The way that its text runs, in radians clockwise from rightwards."""
    return math.atan2(box[1, 1] - box[0, 1], box[1, 0] - box[0, 0])


def turned(box: NDArray, quarters: int) -> NDArray:
    """The same corners, for text that is turned clockwise by this many quarters."""
    return np.roll(box, -quarters, axis=0)


def facing(box: NDArray, angle: float) -> NDArray:
    """The turn of the box whose text runs closest to `angle`."""
    return turned(box, round((angle - direction(box)) / (math.pi / 2)))


def rotation(angle: float) -> NDArray:
    """`points @ rotation(angle)` makes text that runs at `angle` level."""
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


def rectangle(centre: Sequence[float], long: float, tall: float, angle: float = 0) -> NDArray:
    corners = np.array([[-long, -tall], [long, -tall], [long, tall], [-long, tall]]) / 2
    box: NDArray = corners @ rotation(-angle) + centre
    return box


def section(box: NDArray, start: float, end: float) -> NDArray:
    """The part between two shares of the box's width."""
    top, bottom = box[1] - box[0], box[2] - box[3]
    return np.array(
        [box[0] + start * top, box[0] + end * top, box[3] + end * bottom, box[3] + start * bottom]
    )


def main_axis(boxes: Sequence[NDArray]) -> float:
    """The slope that most of the text lies on, from -45 to 135 degrees, in radians."""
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
