"""Small copies of the pictures that a model read, for a client to draw its results on."""

import base64
import io

from PIL import Image

FRAME_SIDE = 320  # the most for a frame, since a clip may have thousands
_PREFIX = "data:image/jpeg;base64,"


def preview_of(image: Image.Image, side: int) -> str:
    """A data URI of a JPEG, whose longer side has at most this many pixels."""
    scale = min(1, side / max(image.size))
    width, height = (max(1, round(scale * each)) for each in image.size)
    image.resize((width, height), reducing_gap=2).save(file := io.BytesIO(), "JPEG", quality=85)
    return _PREFIX + base64.b64encode(file.getvalue()).decode()


def open_preview(uri: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(uri.removeprefix(_PREFIX))), formats=["JPEG"])
