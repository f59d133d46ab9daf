"""Converts pixels to sRGB from the colour space that an ICC profile or CICP code points state."""

import io
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

from servekit.runtime.media.code_points import CodePoints, code_points_of
from servekit.runtime.media.tiles import tile_boxes
from servekit.runtime.types import NDArray

Converter = Callable[[Image.Image], Image.Image]

_MODE_OF_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_ROUNDING = 2  # of 255: the most that the many copies of sRGB's profile differ by

# The numbers are ITU-T H.273's. Each gives x and y of red, green and blue, and white is D65.
_BT_709 = 1
_PRIMARIES = {
    _BT_709: ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06)),
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
_D65 = (0.3127, 0.3290)
_LINEAR, _PQ, _HLG = 8, 16, 18
_WHITE_NITS = 203  # ITU-R BT.2408's white for paper and text. Brighter highlights are clipped.
_HLG_PEAK_NITS, _HLG_GAMMA = 1000, 1.2
_LIGHT_STEPS = 2**14


def srgb_converter(image: Image.Image) -> Converter | None:
    """Return a function that turns an opaque 8-bit tile of `image` into sRGB.

    Returns None for an image that is in sRGB or states no colour space. A profile that is damaged,
    or is for another kind of pixel, is ignored, as viewers ignore it.
    """
    points = code_points_of(image)
    if points and differs_from_srgb(points):
        return lambda tile: from_code_points(points, np.asarray(tile.convert("RGB")))
    profile = image.info.get("icc_profile")
    if not (isinstance(profile, bytes) and (transform := _transform_from(profile))):
        return None
    kind = "CMYK" if image.mode == "CMYK" else Image.getmodebase(image.mode)
    if transform.input_mode != kind and (transform.input_mode != "RGB" or kind == "CMYK"):
        return None
    return lambda tile: transform.apply(tile.convert(transform.input_mode))


@lru_cache(maxsize=8)
def _transform_from(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        mode = _MODE_OF_SPACE[source.profile.xcolor_space]
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, KeyError, UnicodeDecodeError):
        return None
    colours = np.array([list(product(range(0, 256, 51), repeat=3))], np.uint8)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > _ROUNDING else None


def _primaries(points: CodePoints) -> int:
    """The other primaries are unstated, or are those of television, which are close to BT.709."""
    return points.primaries if points.primaries in _PRIMARIES else _BT_709


def is_hdr(points: CodePoints) -> bool:
    return points.transfer in (_LINEAR, _PQ, _HLG)


def differs_from_srgb(points: CodePoints) -> bool:
    return is_hdr(points) or _primaries(points) != _BT_709


def in_tiles(points: CodePoints, rgb: NDArray) -> Image.Image:
    """Do as `from_code_points` does, in little memory."""
    image = Image.new("RGB", rgb.shape[1::-1], None)
    for box in tile_boxes(*image.size):
        left, top, right, bottom = box
        image.paste(from_code_points(points, rgb[top:bottom, left:right]), box)
    return image


def from_code_points(points: CodePoints, rgb: NDArray) -> Image.Image:
    """Convert RGB samples of type uint8 or uint16 to an sRGB image."""
    light = _light_of_levels(points.transfer, np.iinfo(rgb.dtype).max)[rgb]
    to_xyz = _to_xyz(_primaries(points))
    if points.transfer == _HLG:  # its signal is the scene's light, which a display gives contrast
        luminance = light @ to_xyz[1]
        light *= (_HLG_PEAK_NITS / _WHITE_NITS * luminance ** (_HLG_GAMMA - 1))[..., None]
    light = light @ (np.linalg.inv(_to_xyz(_BT_709)) @ to_xyz).T
    steps = (light.clip(0, 1) * _LIGHT_STEPS + 0.5).astype(np.uint16)
    return Image.fromarray(_srgb_of_steps()[steps])


@cache
def _to_xyz(primaries: int) -> NDArray:
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*_PRIMARIES[primaries], _D65)]).T
    return np.asarray(columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3]), np.float32)


@cache
def _light_of_levels(transfer: int, top_level: int) -> NDArray:
    """Return the linear light of each level, by the formulas of ITU-R BT.2100."""
    signal = np.linspace(0, 1, top_level + 1)
    if transfer == _PQ:
        power = signal ** (32 / 2523)
        ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
        light = ratio ** (8192 / 1305) * 10_000 / _WHITE_NITS
    elif transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, bright)
    elif transfer == _LINEAR:
        light = signal
    else:  # viewers show the other curves as sRGB's
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)


@cache
def _srgb_of_steps() -> NDArray:
    light = np.linspace(0, 1, _LIGHT_STEPS + 1)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.asarray(np.rint(255 * signal), np.uint8)
