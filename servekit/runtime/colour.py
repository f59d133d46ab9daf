"""Any of Pillow's pixel modes to 8-bit RGB."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from servekit.runtime.types import NDArray

# Conversions copy their input several times over, so a large image goes through in strips.
_STRIP_PIXELS = 2**22
_DARK, _LIGHT = 96, 160


def to_rgb(image: Image.Image, sample_bits: int = 16, keep_contrast: bool = False) -> Image.Image:
    """Scale deep samples rather than clip them, and lay transparency over white.

    With `keep_contrast`, it goes over whichever of white, black and grey hides the least.
    """
    deep = image.mode.startswith("I") or image.mode == "F"
    if not deep and not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    levels = _black_and_white(image, sample_bits) if deep else None
    rgb = Image.new("RGB", image.size, _backdrop(image) if keep_contrast and not deep else "white")
    for top, strip in _strips(image):
        if levels:
            rgb.paste(_to_8_bits(strip, *levels), (0, top))
        else:
            rgba = strip.convert("RGBA")
            rgb.paste(rgba, (0, top), mask=rgba)
    return rgb


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(image.height, top + rows)))


def _backdrop(image: Image.Image) -> str:
    visible = np.zeros(256)
    for _, strip in _strips(image):
        rgba = strip.convert("RGBA")
        visible += rgba.convert("L").histogram(mask=rgba.getchannel("A"))
    dark, light = visible[:_DARK].sum(), visible[_LIGHT:].sum()
    if light <= 0.01 * visible.sum():
        return "white"
    return "black" if dark <= 0.01 * visible.sum() else "grey"


def _samples(image: Image.Image) -> NDArray:
    return np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)


def _black_and_white(image: Image.Image, sample_bits: int) -> tuple[float, float]:
    if image.mode.startswith("I;16"):
        return 0.0, 2.0 ** min(sample_bits, 16) - 1
    # 32-bit and float samples have no agreed range: take the smallest usual one that fits.
    black = top = 0.0
    for _, strip in _strips(image):
        samples = _samples(strip)
        black, top = min(black, float(samples.min())), max(top, float(samples.max()))
    return black, next((usual for usual in (1.0, 255.0, 65535.0) if top <= usual), top)


def _to_8_bits(image: Image.Image, black: float, white: float) -> Image.Image:
    samples = _samples(image)
    scale = 255 / (white - black)
    grey = (samples * scale + (0.5 - black * scale)).clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)
