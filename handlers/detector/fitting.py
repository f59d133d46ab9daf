"""Fitting a whole image into a detector's input, as the detector's own library does."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from PIL import Image

from servekit.runtime import NDArray

Size = tuple[int, int]  # width and height
Window = tuple[int, int, int, int]  # the image's left, top, width and height in the input

_WITHOUT_ANTIALIASING = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
_MOST_PIXELS_AS_FLOATS = 25e6


@dataclass(frozen=True)
class Fitter:
    """`mode` is one of:

    stretch       to the one shape
    letterbox     fit inside the one shape, and pad evenly
    inside        fit inside the one shape, with no padding
    shorter side  fit inside the wide shape or the tall shape, whichever is like the image
    own           leave resizing to the network. `shapes[0]` has its shorter and its longer side.
    """

    mode: str
    shapes: list[Any]
    interpolation: str
    padding: list[int]
    antialias: bool = True
    # A letterbox is padded only up to a multiple of this. `shorter side` rounds down to one.
    multiple: int | None = None
    network_stretches: bool = False  # for `own`: to `shapes[0]`, as SSD does

    def fit(self, image: Image.Image) -> tuple[NDArray, Window]:
        inner = self._resized(image.size)
        if inner == image.size:
            pixels = np.asarray(image)
        elif self.antialias or self.interpolation not in _WITHOUT_ANTIALIASING:
            pixels = np.asarray(image.resize(inner, Image.Resampling[self.interpolation.upper()]))
        else:
            method = _WITHOUT_ANTIALIASING[self.interpolation]
            pixels = cv2.resize(np.asarray(image), inner, interpolation=method)
        width, height = self._padded(inner)
        left, top = (width - inner[0]) // 2, (height - inner[1]) // 2
        if inner != (width, height):
            borders = top, height - inner[1] - top, left, width - inner[0] - left
            pixels = cv2.copyMakeBorder(pixels, *borders, cv2.BORDER_CONSTANT, value=self.padding)
        return pixels, (left, top, *inner)

    def working_bytes(self, size: Size) -> int:
        """An image that the network resizes is copied several times as floats."""
        return size[0] * size[1] * (48 if self.mode == "own" and self._resized(size) == size else 7)

    def _resized(self, size: Size) -> Size:
        """Each library rounds in its own way, and one pixel more or less moves the scores."""
        (width, height), (across, down) = size, self.shapes[0]
        if self.mode == "stretch":
            return across, down
        if self.mode == "shorter side":
            short, long = _by_shorter_side(min(size), max(size), down, across)
            short, long = (side - side % (self.multiple or 1) for side in (short, long))
            width, height = (long, short) if width >= height else (short, long)
        elif self.mode == "own":
            scale = min(across / min(size), down / max(size))
            fitted = int(width * scale), int(height * scale)
            # torchvision may round a side down by one, and would then resize our result again.
            in_script = tuple(int(side * float(np.float32(scale))) for side in size)
            is_final = fitted == in_script and (min(fitted) == across or max(fitted) == down)
            is_affordable = width * height <= _MOST_PIXELS_AS_FLOATS
            if scale >= 1 / 4 or (is_affordable and not (is_final or self.network_stretches)):
                return size
            width, height = (across, down) if self.network_stretches else fitted
        else:
            scale = min(across / width, down / height)
            width, height = ((int if self.mode == "inside" else round)(n * scale) for n in size)
        return max(1, width), max(1, height)

    def _padded(self, inner: Size) -> Size:
        shape = self.shapes[0]
        if self.mode == "letterbox":
            spare = [full - side for full, side in zip(shape, inner, strict=True)]
            across, down = (each % self.multiple if self.multiple else each for each in spare)
            return inner[0] + across, inner[1] + down
        if self.mode == "stretch":
            return inner
        least = max(inner) // 32 + 1  # a backbone would shrink a thinner strip to nothing
        return max(inner[0], least), max(inner[1], least)


def _by_shorter_side(short: int, long: int, wanted: int, longest: int) -> tuple[int, int]:
    """The shorter and the longer side that transformers' processors give."""
    exact = longest * short / long if long / short * wanted > longest else wanted
    return (short, long) if round(exact) == short else (round(exact), int(exact * long / short))
