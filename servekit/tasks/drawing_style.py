"""The colours and fonts in which results are drawn."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from PIL import Image, ImageDraw, ImageFont

COLOURS = ("#d62728", "#1f77b4", "#2ca02c", "#9467bd", "#e07000")
# Pillow's own font has only basic Latin letters.
_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf")
_CJK_FONTS = ("NotoSansCJK-Regular.ttc", "wqy-zenhei.ttc", *reversed(_FONTS))

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def draw_box(picture: Image.Image, label: str, text: str, box: Sequence[float], size: int) -> None:
    """Outline a box in its label's colour, under a text of this font size."""
    (left, top, right, bottom), draw = box, ImageDraw.Draw(picture)
    colour = COLOURS[zlib.crc32(label.encode()) % len(COLOURS)]
    draw.rectangle((left, top, right, bottom), outline=colour, width=size // 6)
    text, font = f" {text} ", font_for(text, size)
    x, y = max(0, min(left, picture.width - font.getlength(text))), max(0, top - 1.3 * size)
    draw.rectangle((x, y, x + font.getlength(text), y + 1.3 * size), colour)
    draw.text((x, y), text, "white", font)


def font_for(text: str, size: int) -> Font:
    return _first_installed(_CJK_FONTS if max(text, default="") >= "\u2e80" else _FONTS, size)


@cache
def _first_installed(names: tuple[str, ...], size: int) -> Font:
    for name in names:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
