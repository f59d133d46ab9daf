"""Converts any of Pillow's pixel modes to 8-bit sRGB."""

from functools import partial, reduce

import numpy as np
from PIL import Image, TiffImagePlugin
from PIL.ImageChops import darker

from servekit.runtime.media.colour_spaces import Converter, srgb_converter
from servekit.runtime.media.tiles import tiles_of
from servekit.runtime.types import NDArray

_DARK = 96
_WHITE_IS_ZERO, _SIGNED = 0, 2  # a TIFF's photometric interpretation and sample format

# Pillow opens a 16-bit white-is-zero TIFF only if it is little-endian.
TiffImagePlugin.OPEN_INFO.setdefault((b"MM", _WHITE_IS_ZERO, (1,), 1, (16,), ()), ("I;16B",) * 2)


def rgb_converter(image: Image.Image, keep_contrast: bool = False) -> Converter | None:
    """Return a function that converts a tile of `image` to sRGB, or None if it is that already.

    Samples of more than 8 bits are scaled, not clipped. Transparency is laid over white, unless
    that would hide much of the drawing, or with `keep_contrast` any of it.
    """
    from_its_space = srgb_converter(image)
    to_srgb = from_its_space or _to_rgb
    if image.mode.startswith("I") or image.mode == "F":
        levels = _black_and_white(image)
        return lambda tile: to_srgb(_to_8_bits(tile, *levels))
    if image.has_transparency_data:
        return partial(_over, _backdrop(image, keep_contrast), from_its_space)
    return from_its_space if image.mode == "RGB" else to_srgb


def _to_rgb(tile: Image.Image) -> Image.Image:
    return tile.convert("RGB")


def _over(backdrop: str, to_srgb: Converter | None, tile: Image.Image) -> Image.Image:
    rgba, rgb = tile.convert("RGBA"), Image.new("RGB", tile.size, backdrop)
    rgb.paste(to_srgb(rgba) if to_srgb else rgba, mask=rgba)
    return rgb


def _backdrop(image: Image.Image, keep_contrast: bool) -> str:
    """Choose white, or else black or grey for a drawing that is light both inside and at its edge.

    A white shape with a dark outline shows well on white, and so does a photo with a pale fringe.
    """
    light, most_hidden = (160, 0.01) if keep_contrast else (208, 1 / 3)
    inside, outline = np.zeros((2, 256))
    for _, tile in tiles_of(image):
        rgba = tile.convert("RGBA")
        if (alpha := rgba.getchannel("A")).getextrema() == (255, 255):
            continue
        # Yellow is too pale to read on white, yet a yellow shape shows well by its darkest channel.
        brightness = rgba.convert("L") if keep_contrast else reduce(darker, rgba.split()[:3])
        inside += brightness.histogram(mask=alpha)
        outline += _outline(np.asarray(brightness), np.asarray(alpha, np.int16))
    if any(each[light:].sum() <= most_hidden * each.sum() for each in (inside, outline)):
        return "white"
    return "black" if outline[:_DARK].sum() <= 0.01 * outline.sum() else "grey"


def _outline(brightness: NDArray, alpha: NDArray) -> NDArray:
    """Return a histogram of the brightness at each step of the opacity, weighted by that step."""
    histogram = np.zeros(256)
    for axis, (down, across) in enumerate([(1, 0), (0, 1)]):
        steps = np.diff(alpha, axis=axis)
        rows, columns = np.nonzero(steps)
        sizes = steps[rows, columns]
        more_opaque = brightness[rows + down * (sizes > 0), columns + across * (sizes > 0)]
        histogram += np.bincount(more_opaque, np.abs(sizes), minlength=256)
    return histogram


def _samples(image: Image.Image) -> NDArray:
    return np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)


def _black_and_white(image: Image.Image) -> tuple[float, float]:
    """Return the samples that show as black and as white."""
    tags = getattr(image, "tag_v2", {})
    bits = int(np.max(tags.get(TiffImagePlugin.BITSPERSAMPLE, 16)))
    if image.mode.startswith("I;16"):
        levels = 0.0, 2.0 ** min(bits, 16) - 1
    else:
        ranges = [(each.min(), each.max()) for each in (_samples(t) for _, t in tiles_of(image))]
        low, high = float(np.min(ranges)), float(np.max(ranges))
        is_signed = bits == 16 and _SIGNED in tags.get(TiffImagePlugin.SAMPLEFORMAT, ())
        if low < high and (is_signed or low < 0):  # measurements, such as a scanner's or heights
            levels = low, high
        else:  # 32-bit and float samples have no agreed range: take the smallest usual one
            levels = 0.0, next((usual for usual in (1.0, 255.0, 65535.0) if high <= usual), high)
    is_negative = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
    return levels[::-1] if is_negative else levels


def _to_8_bits(image: Image.Image, black: float, white: float) -> Image.Image:
    samples = _samples(image)
    scale = 255 / (white - black)
    grey = (samples * scale + (0.5 - black * scale)).clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)
