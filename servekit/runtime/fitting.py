"""An image of any size to the pixels that a network takes."""

import numpy as np
from PIL import Image

from servekit.runtime.record import Interpolation, Preprocess
from servekit.runtime.types import NDArray


def center_crop(image: Image.Image, size: int) -> NDArray:
    """The image's largest central square, as uint8 pixels of shape (size, size, 3)."""
    return _crop(image, size, size, size, "bicubic")


def fit(image: Image.Image, recipe: Preprocess) -> NDArray:
    """uint8 pixels of shape (height, width, 3). The engine normalises them."""
    if recipe.resize == "stretch":
        size = (recipe.width, recipe.height)
        return np.asarray(image.resize(size, Image.Resampling[recipe.interpolation.upper()]))
    return _crop(image, recipe.width, recipe.height, recipe.resize, recipe.interpolation)


def side_needed(recipe: Preprocess) -> int:
    """How long an image's shorter side must be for `fit` not to enlarge it."""
    return max(recipe.height, recipe.width) if recipe.resize == "stretch" else recipe.resize


def _crop(
    image: Image.Image, width: int, height: int, shorter_side: int, interpolation: Interpolation
) -> NDArray:
    """torchvision's Resize then CenterCrop, to the same rounding, computing only what is kept."""

    def span(length: int, kept: int) -> tuple[float, float]:
        resized = max(kept, length * shorter_side // min(image.size))
        start = round((resized - kept) / 2)
        return start * length / resized, (start + kept) * length / resized

    (left, right), (top, bottom) = span(image.width, width), span(image.height, height)
    # Pillow holds the box in float32, too coarse far along a very long image: cut near it first.
    if max(image.size) > 2**16:
        x, y, side = int(left), int(top), min(image.size)
        image = image.crop((x, y, min(image.width, x + side + 2), min(image.height, y + side + 2)))
        left, right, top, bottom = left - x, right - x, top - y, bottom - y
    box = (left, top, min(right, image.width), min(bottom, image.height))
    return np.asarray(image.resize((width, height), Image.Resampling[interpolation.upper()], box))
