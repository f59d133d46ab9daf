"""A picture of a detector's reply: the image, with a labelled box around each object."""

from collections.abc import Sequence

from PIL import Image

from servekit.runtime.media import images
from servekit.runtime.record import Limits
from servekit.tasks.detector.scoring import Box
from servekit.tasks.drawing_style import draw_box

_LONGEST_SIDE = 2000


def draw_boxes(data: bytes, boxes: Sequence[Box], limits: Limits) -> Image.Image:
    header = images.open_image(data, limits.megapixels)
    decoded = images.decode(header, limits.megapixels, _LONGEST_SIDE)
    (picture := decoded.image.copy()).thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    scale, size = picture.width / decoded.original_size[0], max(12, max(picture.size) // 50)
    for label, score, box in reversed(boxes):  # so that the best are on top
        draw_box(picture, label, f"{label} {score:.0%}", [scale * each for each in box], size)
    return picture
