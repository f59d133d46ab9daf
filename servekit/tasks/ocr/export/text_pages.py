"""Seeded pages of drawn words, from clean print to poor scans and banners.

Their fonts come with matplotlib, so every machine draws the same pages.
"""

import io
import random
import string
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from servekit.common.samples import PHOTO_FILES, photo

FONTS = tuple(
    str(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf"))
    for name in (
        "DejaVuSans",
        "STIXGeneral",
        "DejaVuSansMono",
        "DejaVuSerif-Bold",
        "STIXGeneralItalic",
        "DejaVuSans-Bold",
        "DejaVuSerif",
    )
)
_WORDS = """the of and for with from which their would about invoice total amount payment order
quantity customer address street number account balance received quickly jumping frozen mixed
December Tuesday London Zürich café señor report figure annual review below approved by weight"""
_WIDTH, _ROWS = 400, 7


class TextPage(NamedTuple):
    image: Image.Image
    text: str


def text_pages(count: int, seed: int) -> Iterator[TextPage]:
    rng = random.Random(seed)
    for number in range(count):
        page = _draw(rng, is_banner=number % 4 == 3)
        yield page._replace(image=_scanned(rng, page.image)) if number % 4 in (1, 2) else page


def stroke_pages(count: int) -> Iterator[Image.Image]:
    """Rows of dense, square signs. They say nothing, but excite a network as Chinese does."""
    rng = random.Random(0)
    for _ in range(count):
        size, image = rng.randint(22, 44), Image.new("RGB", (_WIDTH, 200), "white")
        for top in range(12, image.height - size, 2 * size):
            for left in range(12, _WIDTH - size, size):
                for _ in range(rng.randint(3, 11)):
                    x, y, u, v = (rng.uniform(0.08, 0.92) * size for _ in range(4))
                    u, v = rng.choices([(u, y), (x, v), (u, v)], [4, 3, 2])[0]
                    stroke = left + x, top + y, left + u, top + v
                    ImageDraw.Draw(image).line(stroke, "black", size // 16)
        yield image


def _word(rng: random.Random) -> str:
    if rng.random() < 0.2:
        return "".join(rng.choices(string.ascii_uppercase + 3 * string.digits, k=rng.randint(2, 7)))
    word = rng.choice(_WORDS.split())
    return rng.choice([word, word, word.title(), word.upper()]) + rng.choice([*",.:", *[""] * 12])


def _draw(rng: random.Random, is_banner: bool) -> TextPage:
    size = rng.randint(14, 40) if is_banner else rng.choice([10, 11, 12, 13, 15, 18, 26])
    font, pitch = ImageFont.truetype(rng.choice(FONTS), size), round(size * rng.uniform(1.3, 1.8))
    image, ink = Image.new("RGB", (_WIDTH, (_ROWS + 1) * pitch), "white"), (0, 0, 0)
    if is_banner:
        red, green, blue = (rng.randint(0, 255) for _ in range(3))
        scene = photo(rng.choice(PHOTO_FILES).removesuffix(".jpg")).resize(image.size)
        image = Image.blend(scene, Image.new("RGB", image.size, (red, green, blue)), 0.6)
        ink = (0, 0, 0) if red + 2 * green + blue > 560 else (255, 255, rng.randint(0, 255))
    lines = []
    for row in range(_ROWS):
        words, room = [_word(rng)], rng.uniform(0.2, 1) * (_WIDTH - 40)
        while font.getlength(" ".join([*words, word := _word(rng)])) < room:
            words.append(word)
        lines.append(" ".join(words))
        ImageDraw.Draw(image).text((20, (row + 1) * pitch), lines[-1], ink, font, anchor="lm")
    return TextPage(image, "\n".join(lines))


def _scanned(rng: random.Random, image: Image.Image) -> Image.Image:
    tilted = image.rotate(rng.uniform(-1.5, 1.5), Image.Resampling.BICUBIC, fillcolor="white")
    grey = np.asarray(tilted.convert("L").filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.9))))
    noisy = grey + np.random.default_rng(rng.getrandbits(32)).normal(0, 12, grey.shape)
    if rng.random() < 0.5:  # a fax
        noisy = np.where(noisy > 170, 255, 0)
    else:
        noisy = rng.uniform(0, 110) + noisy * rng.uniform(0.45, 0.6)
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG")
    return Image.open(file).convert("RGB")
