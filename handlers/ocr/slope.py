"""Measures the slope of the page's rows, exactly enough to match a label with a distant value."""

import math
from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np

from servekit.runtime import Image, NDArray

from . import crops, geometry
from .line import Line

_HEIGHT = 32
_SAMPLES = 24
_STRIP = 4  # columns that are shifted together
_MAX_ASPECT = 20
_TURNS = np.radians(np.linspace(-5, 5, 41))
_FINE_TURNS = np.radians(sorted(np.linspace(-0.6, 0.6, 13), key=abs))
_MAX_BOXES = 300  # they are compared in pairs


def row_slope(page: Image, lines: Sequence[Line], angle: float) -> float:
    """Refine `angle`, which comes from the boxes: short boxes stay level on a tilted page."""
    along = [
        line.box
        for line in lines
        if line.is_legible and math.cos(geometry.direction(line.box) - angle) > 0.95
    ]
    if len(along) < 2:
        return angle
    longest = sorted(along, key=geometry.aspect)[-_SAMPLES:]
    angle += float(_TURNS[np.argmax(sum(_sharpness(page, box, angle) for box in longest))])
    return angle + float(max(_FINE_TURNS, key=lambda turn: _alignment(along, angle + turn)))


def _sharpness(page: Image, box: NDArray, angle: float) -> NDArray:
    """Score each trial rotation by how well the letters' tops and bottoms line up."""
    tall = geometry.height(box)
    long = min(geometry.width(box), _MAX_ASPECT * tall)
    width = max(1, round(_HEIGHT * long / tall))
    level = geometry.rectangle(box.mean(axis=0), long, tall, angle)
    grey = crops.cut_grey(page, level, width, _HEIGHT, is_sharp=True).astype(np.float32)
    edges = np.diff(cv2.GaussianBlur(grey, (0, 0), 0.8), axis=0) / (1 + grey.std())
    # A column is shifted in its spectrum. Interpolation would blur every turn but the level one.
    strips = np.add.reduceat(edges, np.arange(0, width, _STRIP), axis=1)
    spectra = np.fft.rfft(strips, 2 * _HEIGHT, axis=0)
    shifted = np.einsum("tfs,fs->tf", _shifts()[..., : spectra.shape[1]], spectra)
    energy: NDArray = (np.abs(shifted) ** 2).sum(axis=1)
    return energy


@cache
def _shifts() -> NDArray:
    """The factor that shifts a strip of columns, by turn, frequency and strip."""
    starts = np.arange(0, _MAX_ASPECT * _HEIGHT + 1, _STRIP)
    cycles = np.tan(_TURNS)[:, None, None] * np.fft.rfftfreq(2 * _HEIGHT)[:, None] * starts
    return np.asarray(np.exp(2j * np.pi * cycles), np.complex64)


def _alignment(boxes: Sequence[NDArray], angle: float) -> float:
    """Count the pairs of boxes that are level with each other. Nearly level pairs count in part."""
    corners = np.array(boxes[:_MAX_BOXES])
    middles = (corners.mean(axis=1) @ geometry.rotation(angle))[:, 1]
    reach = np.median(np.linalg.norm(corners[:, 3] - corners[:, 0], axis=1)) / 4
    return float(np.exp(-(((middles[:, None] - middles) / reach) ** 2)).sum())
