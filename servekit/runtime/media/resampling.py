"""Resamples a part of an image with Pillow's filters, by SIMD code where that is faster."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from servekit.runtime.record import Interpolation
from servekit.runtime.types import NDArray

try:
    import cykooz_resizer as simd
except ImportError:  # it has no wheels for Linux on Arm
    simd = None

Size = tuple[int, int]  # width and height, in Pillow's order
Box = tuple[float, float, float, float]  # left, top, right and bottom

_SIMD_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom"}
_FILTER_RADIUS = 2  # of the wider filter, in pixels of the coarser image
# Past these limits, copying the image costs more time or memory than SIMD saves.
_MAX_PIXELS_FOR_SIMD = 2**22
_MAX_ASPECT_FOR_SIMD = 3


class Reduction(NamedTuple):
    """Where the whole picture lies in an image that was decoded at a smaller scale.

    A crop that was planned from the image's own rounded size would be up to a pixel off, and that
    moves a network's scores more than the smaller scale does.
    """

    size: Size
    full_size: Size
    scale: float = 1
    origin: tuple[float, float] = (0, 0)

    @classmethod
    def of(cls, image: Image.Image) -> "Reduction":
        attached: Reduction | None = image.info.get("reduction")  # which a cropped copy inherits
        return attached if attached and attached.size == image.size else cls(image.size, image.size)

    def attach_to(self, image: Image.Image) -> None:
        image.info["reduction"] = self

    def locate(self, box: Box) -> Box:
        """Convert a box from the full picture's pixels to the reduced image's."""
        left, top, right, bottom = (
            min(start + edge * self.scale, length)
            for start, edge, length in zip(self.origin * 2, box, self.size * 2, strict=True)
        )
        return left, top, right, bottom


def resample(image: Image.Image, box: Box, size: Size, interpolation: Interpolation) -> NDArray:
    """Return the pixels of `box`, resized to `size`."""
    is_modest = image.width * image.height <= _MAX_PIXELS_FOR_SIMD and (
        max(image.size) <= _MAX_ASPECT_FOR_SIMD * min(image.size)
    )
    if simd and interpolation in _SIMD_FILTERS and image.mode == "RGB" and is_modest:
        return _with_simd(image, box, size, _SIMD_FILTERS[interpolation])
    return _with_pillow(image, box, size, interpolation)


def _with_pillow(image: Image.Image, box: Box, size: Size, interpolation: Interpolation) -> NDArray:
    left, top, right, bottom = box
    # Pillow holds the box in float32, too coarse far along a very long image: cut near it first.
    if max(image.size) > 2**16:
        x, y = int(left), int(top)
        ends = min(image.width, int(right) + 2), min(image.height, int(bottom) + 2)
        image = image.crop((x, y, *ends))
        left, right, top, bottom = left - x, right - x, top - y, bottom - y
    box = (left, top, min(right, image.width), min(bottom, image.height))
    return np.asarray(image.resize(size, Image.Resampling[interpolation.upper()], box))


def _with_simd(image: Image.Image, box: Box, size: Size, filter_name: str) -> NDArray:
    """Resize the rows and then the columns, as Pillow does for all but tall images.

    In one call the library takes the columns first. Each pass clips its overshoot, so the other
    order would differ from Pillow by up to 30 of 255 at hard edges.
    """
    (left, top, right, bottom), (width, height) = box, size
    algorithm = simd.ResizeAlg.convolution(simd.FilterType[filter_name])

    def resized(source: Image.Image, rows: int, *crop: float) -> Image.Image:
        target = Image.new("RGB", (width, rows), None)
        options = simd.ResizeOptions(algorithm, use_alpha=False, crop_box=simd.CropBox(*crop))
        simd.Resizer().resize_pil(source, target, options)
        return target

    reach = _FILTER_RADIUS * max(1, (bottom - top) / height)
    first = max(0, math.floor(top - reach))
    rows = min(image.height, math.ceil(bottom + reach)) - first
    narrow = resized(image, rows, left, first, right - left, rows)
    return np.asarray(resized(narrow, height, 0, top - first, width, bottom - top))
