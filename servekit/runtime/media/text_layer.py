"""A PDF page's own text, and which of it a viewer shows."""

from typing import NamedTuple

import numpy as np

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
    lacks_font: bool


class TextLayer:
    """`preview` is the page in grey at a third of its size, and `rest` is that without the text."""

    def __init__(self, facts: Json, previews: bytes) -> None:
        self.size: tuple[int, int] = tuple(facts["size"])
        self.has_undrawn: bool = facts["has_undrawn"]
        # Each font's characters with the lengths of their outlines, which are -1 if unknown.
        self.fonts = {font: set(map(tuple, each)) for font, each in facts["fonts"].items()}
        self.preview, self.rest = np.frombuffer(previews, np.uint8).reshape(2, *facts["preview"])
        self.words = self._words(facts["words"]) if facts["words"] else []

    def _words(self, found: list[Json]) -> list[LayerWord]:
        """Text under a black box, in the paper's colour or off the page changes no pixel."""
        change = np.abs(self.preview.astype(np.int16) - self.rest) >= _MIN_CHANGE
        boxes, line_boxes = (np.array([e[key] for e in found]) for key in ("box", "line_box"))
        scale = np.array(change.shape[::-1]) / self.size
        starts = np.floor(boxes.min(axis=1) * scale).clip(0, 2**30).astype(int).tolist()
        ends = np.ceil(boxes.max(axis=1) * scale).clip(0, 2**30).astype(int).tolist()
        heights = np.linalg.norm(line_boxes[:, 3] - line_boxes[:, 0], axis=1) * scale[0]
        words = []
        for n, (each, (left, top), (right, bottom)) in enumerate(
            zip(found, starts, ends, strict=True)
        ):
            inked = change[top:bottom, left:right].any(axis=int(bottom - top > right - left))
            edges = np.concatenate([[-1], np.flatnonzero(inked), [max(right - left, bottom - top)]])
            is_shown = each["is_drawn"] and not each["lacks_glyph"] and len(edges) > 2
            blank = (edges[1:] - edges[:-1]).max() - 1
            words.append(
                LayerWord(
                    each["text"],
                    boxes[n],
                    line_boxes[n],
                    str(each["font"]),
                    each["follows_space"],
                    is_shown,
                    is_shown and blank > _MAX_BLANK * heights[n] + 1,
                    not each["is_drawn"],
                    each["lacks_glyph"],
                )
            )
        return words
