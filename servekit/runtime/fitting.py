"""An image of any size to the pixels that a network takes."""

import numpy as np
from PIL import Image

from servekit.runtime.record import Interpolation, Preprocess
from servekit.runtime.types import NDArray

# Past these, copying the image and resizing what the crop drops cost more than torch saves.
_MAX_PIXELS_FOR_TORCH = 2**22
_MAX_ASPECT_FOR_TORCH = 3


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
    """torchvision's Resize then CenterCrop, to the same rounding."""
    full_width = max(width, image.width * shorter_side // min(image.size))
    full_height = max(height, image.height * shorter_side // min(image.size))
    x, y = round((full_width - width) / 2), round((full_height - height) / 2)
    if (
        interpolation in ("bilinear", "bicubic")
        and image.mode == "RGB"
        and image.width * image.height <= _MAX_PIXELS_FOR_TORCH
        and max(image.size) <= _MAX_ASPECT_FOR_TORCH * min(image.size)
    ):
        rgbx = _resize_with_torch(image, full_width, full_height, interpolation)
        return np.stack([rgbx[y : y + height, x : x + width, c] for c in range(3)], axis=-1)

    left, right = (edge * image.width / full_width for edge in (x, x + width))
    top, bottom = (edge * image.height / full_height for edge in (y, y + height))
    # Pillow holds the box in float32, too coarse far along a very long image: cut near it first.
    if max(image.size) > 2**16:
        x, y, side = int(left), int(top), min(image.size)
        image = image.crop((x, y, min(image.width, x + side + 2), min(image.height, y + side + 2)))
        left, right, top, bottom = left - x, right - x, top - y, bottom - y
    box = (left, top, min(right, image.width), min(bottom, image.height))
    return np.asarray(image.resize((width, height), Image.Resampling[interpolation.upper()], box))


def _resize_with_torch(image: Image.Image, width: int, height: int, mode: str) -> NDArray:
    """Pillow's filters in SIMD, three times as fast on four-byte pixels."""
    import torch

    pixels = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    batch = pixels.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(batch, (height, width), mode=mode, antialias=True)
    return resized[0].permute(1, 2, 0).numpy()
