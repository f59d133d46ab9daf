"""Resizes and crops an image of any size to a network's input."""

import numpy as np
from PIL import Image

from servekit.runtime.media.resampling import Reduction, Size, resample
from servekit.runtime.record import Crop, Interpolation, Preprocess, Rounding
from servekit.runtime.types import NDArray

Window = tuple[int, int, int, int]  # left, top, width and height, in the resized image

_MAX_SIDE_TO_MAP = 2**20  # a very thin image grows to any length as its shorter side is enlarged


def center_crop(image: Image.Image, size: int) -> NDArray:
    """Resize the image's largest central square to uint8 pixels of shape (size, size, 3)."""
    resized = _by_shorter_side(Reduction.of(image).full_size, size, (size, size))
    return _crop(image, resized, _centre(resized, (size, size), None), "bicubic")


def fit(image: Image.Image, recipe: Preprocess) -> NDArray:
    """Return uint8 RGB pixels of shape (height, width, 3). The engine normalises them."""
    size = (recipe.width, recipe.height)
    if recipe.channels == "grey":
        image = image.convert("L")  # before resizing, as a data set's loader does
    resized, window = plan(Reduction.of(image).full_size, recipe)
    if recipe.picks_pixels:
        pixels = _pick_nearest(image, resized, window, recipe.rounding)
    elif recipe.resize == "stretch" and Reduction.of(image).scale == 1:
        pixels = np.asarray(image.resize(size, Image.Resampling[recipe.interpolation.upper()]))
    else:
        pixels = _crop(image, resized, window, recipe.interpolation)
    if recipe.channels == "grey":
        pixels = np.stack([pixels] * 3, axis=-1)
    return pixels if pixels.shape[:2] == size[::-1] else _pad(pixels, recipe)


def plan(source: Size, recipe: Preprocess) -> tuple[Size, Window]:
    """Return the size to resize an image to, and the part of the result to keep."""
    size = (recipe.width, recipe.height)
    if recipe.resize == "stretch":
        resized = size
    elif isinstance(recipe.resize, int):
        resized = _by_shorter_side(source, recipe.resize, size)
    else:
        resized = _by_box(source, recipe.resize[::-1], recipe.crop)
    return resized, _centre(resized, size, recipe.rounding)


def side_needed(recipe: Preprocess) -> int:
    """Return how long an image's shorter side must be for `fit` not to enlarge the image."""
    if recipe.resize == "stretch":
        return max(recipe.height, recipe.width)
    return recipe.resize if isinstance(recipe.resize, int) else max(recipe.resize)


def _by_shorter_side(source: Size, side: int, crop: Size) -> Size:
    """Return the size that torchvision's Resize gives, with the same rounding."""
    width, height = (length * side // min(source) for length in source)
    if side < min(crop):
        return width, height
    return max(crop[0], width), max(crop[1], height)  # an oblong crop is filled, not padded


def _by_box(source: Size, box: Size, mode: Crop) -> Size:
    """Return the size that timm's crop modes give, with the same rounding."""
    if mode == "squash":
        return box
    ratios = source[0] / box[0], source[1] / box[1]
    ratio = max(ratios) if mode == "border" else min(ratios)
    return max(1, round(source[0] / ratio)), max(1, round(source[1] / ratio))


def _pad(pixels: NDArray, recipe: Preprocess) -> NDArray:
    """Pad with the mean colour for timm's border mode, and with black for every other crop."""
    colour = [round(255 * each) for each in recipe.mean] if recipe.crop == "border" else 0
    padded = np.full((recipe.height, recipe.width, 3), np.clip(colour, 0, 255), np.uint8)
    height, width = pixels.shape[:2]
    top, left = (recipe.height - height) // 2, (recipe.width - width) // 2
    padded[top : top + height, left : left + width] = pixels
    return padded


def _centre(resized: Size, size: Size, rounding: Rounding | None) -> Window:
    """Return the central window of `size`, which is smaller if the resized image is."""
    width, height = min(size[0], resized[0]), min(size[1], resized[1])
    spare = resized[0] - width, resized[1] - height
    x, y = (each // 2 if rounding == "transformers" else round(each / 2) for each in spare)
    return x, y, width, height


def _pick_nearest(
    image: Image.Image, resized: Size, window: Window, rounding: Rounding | None
) -> NDArray:
    """Resize by nearest neighbour. Pillow and torch break ties between pixels differently."""

    def sources(length: int, new_length: int, start: int, count: int) -> NDArray:
        if rounding == "transformers" or new_length > _MAX_SIDE_TO_MAP:
            scale = np.float64(np.float32(length) / np.float32(new_length))
            centres = ((np.arange(start, start + count) + 0.5) * scale).astype(np.float32)
            return np.asarray(np.minimum(centres.astype(np.int64), length - 1))
        places = Image.fromarray(np.arange(length, dtype=np.int32)[None])
        picked = places.resize((new_length, 1), Image.Resampling.NEAREST)
        return np.asarray(picked)[0, start : start + count]

    x, y, width, height = window
    columns = sources(image.width, resized[0], x, width)
    left, right = int(columns[0]), int(columns[-1]) + 1
    # Row by row, so that a large image is never copied whole.
    rows = sources(image.height, resized[1], y, height).tolist()
    return np.stack(
        [np.asarray(image.crop((left, n, right, n + 1)))[0, columns - left] for n in rows]
    )


def _crop(
    image: Image.Image, resized: Size, window: Window, interpolation: Interpolation
) -> NDArray:
    reduction, (x, y, width, height) = Reduction.of(image), window
    left, right = (edge * reduction.full_size[0] / resized[0] for edge in (x, x + width))
    top, bottom = (edge * reduction.full_size[1] / resized[1] for edge in (y, y + height))
    box = reduction.locate((left, top, right, bottom))
    return resample(image, box, (width, height), interpolation)
