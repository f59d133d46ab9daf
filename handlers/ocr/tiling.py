"""Scales a page of any size, and cuts it into overlapping tiles for the detector."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL.Image import Resampling

from servekit.runtime import Image, NDArray

# The engine compiles code for each new shape, which can take longer than running it, and keeps
# it. So a page is stretched a little, to tiles with these sides.
_SIDES = (64, 128, 192, 256, 384, 512, 640, 768)
_OVERLAP = 64
_MARGIN = 8  # the detector misses text that touches the edge


@dataclass(frozen=True)
class Axis:
    """How one side of the page maps to the canvas that the tiles cover."""

    tile: int
    count: int
    offset: int  # of the page on the canvas
    length: int  # of the page on the canvas
    scale: float

    @classmethod
    def plan(cls, pixels: int, scale: float) -> "Axis":
        wanted = max(1.0, pixels * scale) + 2 * _MARGIN
        count = max(1, math.ceil((wanted - _OVERLAP) / (1.1 * _SIDES[-1] - _OVERLAP)))
        ideal = (wanted + (count - 1) * _OVERLAP) / count
        tile = min(_SIDES, key=lambda side: abs(math.log(side / ideal)))
        canvas = count * tile - (count - 1) * _OVERLAP
        length = max(1, min(canvas - 2 * _MARGIN, round(1.25 * pixels * scale)))
        return cls(tile, count, (canvas - length) // 2, length, length / pixels)

    @property
    def canvas(self) -> int:
        return self.count * self.tile - (self.count - 1) * _OVERLAP

    def spans(self) -> Iterator[tuple[int, slice]]:
        """Return each tile's start, and the part of the tile that no neighbour sees better."""
        for number in range(self.count):
            first, last = number == 0, number == self.count - 1
            trusted = slice(
                0 if first else _OVERLAP // 2, self.tile - (0 if last else _OVERLAP // 2)
            )
            yield number * (self.tile - _OVERLAP), trusted


def cut_tile(page: Image, x: Axis, y: Axis, left: int, top: int, paper: NDArray) -> NDArray:
    """Return the canvas's tile at (left, top). `paper` is the colour around the page."""
    x0, x1 = max(left - x.offset, 0), min(left + x.tile - x.offset, x.length)
    y0, y1 = max(top - y.offset, 0), min(top + y.tile - y.offset, y.length)
    box = x0 / x.scale, y0 / y.scale, min(x1 / x.scale, page.width), min(y1 / y.scale, page.height)
    resample = Resampling.BICUBIC if x.scale > 1 else Resampling.BILINEAR
    tile = np.tile(paper.astype(np.uint8), (y.tile, x.tile, 1))
    column, row = x0 + x.offset - left, y0 + y.offset - top
    part = page.resize((x1 - x0, y1 - y0), resample, box, reducing_gap=2)
    tile[row : row + part.height, column : column + part.width] = np.asarray(part)
    return tile


def paper_colour(page: Image) -> NDArray:
    return edge_colour(np.asarray(page.resize((64, 64), Resampling.NEAREST)))


def edge_colour(pixels: NDArray) -> NDArray:
    """Return the typical colour along an image's edges."""
    return np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)
