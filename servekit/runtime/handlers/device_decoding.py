"""Decides which of an image handler's files may skip the CPU, to be decoded on a GPU."""

from collections.abc import Callable
from typing import Any

from PIL.ImageFile import ImageFile

from servekit.runtime.engines.network import UnseenImage
from servekit.runtime.media.colour_spaces import srgb_converter
from servekit.runtime.media.images import orientation_of
from servekit.runtime.media.jpeg_scans import END_MARKER

_MAX_PIXELS = 25e6  # a GPU decodes at full size
_MAX_ASPECT = 4


def only_fits(preprocess: Callable[[Any], Any], network: object) -> bool:
    """Whether `preprocess` returns `network.fit(image)`, and never looks at the image."""
    try:
        return preprocess(image := UnseenImage()) is image and image.fitted_by == [network]
    except Exception:  # it has none of an image's attributes
        return False


def suits_device(header: ImageFile, data: bytes) -> bool:
    """A whole, upright JPEG in sRGB. The CPU takes the rest, and names what is wrong with any."""
    return (
        (header.format, header.mode) == ("JPEG", "RGB")
        and header.info.get("adobe_transform") != 0  # stored as RGB, and not as YCbCr
        and header.width * header.height <= _MAX_PIXELS
        and max(header.size) <= _MAX_ASPECT * min(header.size)
        and data.endswith(END_MARKER)
        and orientation_of(header) == 1
        and srgb_converter(header) is None
    )
