"""Bounds the memory that decoding an image takes, from its header."""

import math
from typing import NamedTuple

from PIL.ImageFile import ImageFile

from servekit.runtime.media.images import CANVAS_PIXELS, divisor_for

# Bytes for each pixel at the peak, for an image below CANVAS_PIXELS and for a larger one, which is
# converted in place. Pillow holds four. test_footprint.py checks these.
_PEAKS = {"JPEG": (8, 4.6), "MPO": (8, 4.6), "PNG": (11, 4.6), "WEBP": (18, 9), "GIF": (9, 9)}
_PEAK_OF_OTHERS = 18
_CANVAS_BYTES = 64 * 2**20  # for the tiles of a conversion in place
_ROW_BYTES = 16  # a PNG's decoder keeps two rows, at up to eight bytes a pixel
_POINTER_BYTES = 16  # Pillow's for each row, in two images


class Footprint(NamedTuple):
    peak: float  # while decoding
    size: tuple[int, int]  # of the decoded image

    def with_work(self, working_bytes: float) -> float:
        """The peak, if a handler then takes these bytes beside the decoded image."""
        return max(self.peak, 4 * self.size[0] * self.size[1] + working_bytes)


def footprint_of(header: ImageFile, min_side: int | None = None) -> Footprint:
    is_jpeg = header.format in ("JPEG", "MPO")
    divisor = divisor_for(header.size, min_side) if is_jpeg else 1
    width, height = (math.ceil(side / divisor) for side in header.size)
    small, large = _PEAKS.get(header.format or "", (_PEAK_OF_OTHERS, _PEAK_OF_OTHERS))
    pixels = width * height
    peak = pixels * small if pixels < 1.01 * CANVAS_PIXELS else pixels * large + _CANVAS_BYTES
    if is_jpeg and header.info.get("progressive"):  # libjpeg keeps every coefficient
        samples = [across * down for _, across, down, _ in getattr(header, "layer", ())]
        peak += 2 * header.width * header.height * sum(samples) / max(samples)
    return Footprint(peak + _ROW_BYTES * width + _POINTER_BYTES * height, (width, height))
