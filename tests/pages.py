"""Drawn pages for the OCR tests."""

import random
import re

import pytest
from PIL import Image, ImageDraw, ImageFont

from servekit.tasks.ocr.word_f1 import count_words, word_f1
from tests.support import encoded

WORDS = (
    "river stone market window garden yellow bridge winter paper forest number travel morning "
    "silver engine pocket orange castle butter mountain pencil harbour summer ticket"
)


def sentences(count, words=5, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS.split(), k=words)) for _ in range(count)]


def write(page, lines, at, size=24, colour="black", leading=1.4):
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(size)
    for number, line in enumerate(lines):
        draw.text((at[0], at[1] + number * size * leading), line, colour, font)
    return page


def font(name, size):
    try:
        return ImageFont.truetype(name, size)
    except OSError:
        pytest.skip(f"needs {name}: apt-get install fonts-{{liberation,dejavu-core,noto-cjk}}")


def squashed(text):
    """The lines, with no spaces and one kind of dash."""
    return [
        re.sub("[\u2010-\u2015\u2212]", "-", line.replace(" ", "")) for line in text.splitlines()
    ]


def blank(width, height, colour="white", mode="RGB"):
    return Image.new(mode, (width, height), colour)


def note(lines, size=24):
    return write(blank(24 * size, round((len(lines) * 1.4 + 3) * size)), lines, (size, size), size)


def document(pages, file_format):
    settings = {"resolution": 150} if file_format == "PDF" else {"compression": "tiff_deflate"}
    first, *others = (page.copy() for page in pages)  # saving leaves settings on an image
    return encoded(first, file_format, save_all=True, append_images=others, **settings)


def f1(text, lines):
    return word_f1([count_words(text, " ".join(lines))]).value
