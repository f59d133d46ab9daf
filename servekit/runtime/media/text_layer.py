"""A PDF page's own text, and which of it a viewer shows."""

import math
from typing import NamedTuple

import numpy as np

from servekit.runtime.media.layer_words import PlacedWord, find_words
from servekit.runtime.types import Json, NDArray

_MIN_CHANGE = 8  # of 255, that drawing a word must make to some pixel
_MAX_BLANK = 0.6  # in line heights; a word with a longer blank stretch is partly covered


class LayerWord(NamedTuple):
    text: str  # with U+FFFD for a character that its font does not identify
    box: NDArray  # four corners in the rendering's pixels, clockwise from the text's top left
    line_box: NDArray  # the same, as tall as its line
    font: str
    follows_space: bool
    is_shown: bool
    is_partly_shown: bool
    is_invisible: bool  # by design, as the words of an earlier OCR are
    size: float  # the font's, in pixels
    is_bold: bool
    widths: list[int]  # of each character's ink, in thousandths of the size


class TextLayer:
    """`preview` is the page in grey at a third of its size, and `rest` is that without the text."""

    def __init__(self, facts: Json, data: bytes) -> None:
        self.size: tuple[int, int] = tuple(facts["size"])
        self.has_undrawn: bool = facts["has_undrawn"]
        # Each font's characters with the lengths of their outlines, which are -1 if unknown.
        self.fonts = {font: set(map(tuple, each)) for font, each in facts["fonts"].items()}
        shape = 2, *facts["preview"]
        self.preview, self.rest = np.frombuffer(data, np.uint8, math.prod(shape)).reshape(shape)
        found = find_words(facts, data[math.prod(shape) :])
        self.words = self._as_shown(found) if found else []

    def _as_shown(self, found: list[PlacedWord]) -> list[LayerWord]:
        """Text under a black box, in the paper's colour or off the page changes no pixel."""
        both = self.preview, self.rest
        change = np.maximum(*both) - np.minimum(*both) >= _MIN_CHANGE
        boxes, line_boxes = np.array([e.box for e in found]), np.array([e.line_box for e in found])
        scale = np.array(change.shape[::-1]) / self.size
        starts = np.floor(boxes.min(axis=1) * scale).clip(0, 2**30).astype(int).tolist()
        ends = np.ceil(boxes.max(axis=1) * scale).clip(0, 2**30).astype(int).tolist()
        heights = np.linalg.norm(line_boxes[:, 3] - line_boxes[:, 0], axis=1) * scale[0]
        words = []
        for word, (left, top), (right, bottom), height in zip(
            found, starts, ends, heights.tolist(), strict=True
        ):
            wide, tall = right - left, bottom - top
            inked = change[top:bottom, left:right].any(axis=int(tall > wide)).tobytes()
            *blanks, last = map(len, inked.split(b"\1"))
            off_page = max(wide, tall) - len(inked)
            is_shown = word.is_drawn and not word.lacks_glyph and bool(blanks)
            is_partial = is_shown and max(*blanks, last + off_page) > _MAX_BLANK * height + 1
            words.append(LayerWord(*word[:5], is_shown, is_partial, not word.is_drawn, *word[7:]))
        return words
