"""A PDF page's own text, as lines, and whether it can be trusted.

A font may draw the right letters and name the wrong ones, so the recogniser reads a sample of each.
"""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from itertools import pairwise

import cv2
import numpy as np
from PIL.Image import fromarray

from servekit.runtime import Image, LayerWord, TextLayer

from . import geometry, ink
from .line import SURE, Line, Word
from .recognition import Recogniser
from .right_to_left import is_right_to_left

Glyphs = set[tuple[str, int]]  # a font's characters, with the lengths of their outlines

_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_MAX_GAP = 0.9  # within a line, in line heights
_MARGIN = 0.1
_SAMPLE_CHARACTERS = 16
_MIN_LIKENESS = 0.7
_KNOWN_SHARE = 0.8  # of a font's glyphs, from which on it counts as one that has been checked

# In the preview's pixels, which are about 0.01 inch.
_MIN_RULE = 18
_MIN_MARK = 4
_EDGE_CONTRAST = 24  # of 255


def lines_of(words: Sequence[LayerWord]) -> list[Line]:
    return [_as_line(run) for run in _runs([word for word in words if not _is_symbol(word)])]


def is_trusted(
    recogniser: Recogniser, layer: TextLayer, page: Callable[[], Image], checked: list[Glyphs]
) -> bool:
    """`checked` holds the document's fonts that have passed, and gains this page's."""
    by_font: defaultdict[str, list[LayerWord]] = defaultdict(list)
    for word in layer.words:
        if word.is_shown and not _is_symbol(word):
            by_font[word.font].append(word)
    shown = [word for words in by_font.values() for word in words]
    characters = set("".join(word.text for word in shown))
    if any(word.is_partly_shown for word in shown) or any(map(_is_unknown, characters)):
        return False
    for font, words in by_font.items():
        glyphs = layer.fonts[font]
        if any(len(glyphs & each) >= _KNOWN_SHARE * len(glyphs) for each in checked):
            continue
        if sample := _sample(words):
            preview, scale = fromarray(layer.preview).convert("RGB"), layer.preview.shape[1]
            is_right = _is_read(recogniser, preview, sample, scale / layer.size[0])
            if not (is_right or _is_read(recogniser, page(), sample, 1)):
                return False
            checked.append({glyph for glyph in glyphs if glyph[1] >= 0})
    return True


def has_other_marks(layer: TextLayer) -> bool:
    """Whether the page shows more than its text, rules and plain shading. That may be text too."""
    change = cv2.morphologyEx(layer.rest, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))
    edges = (change > _EDGE_CONTRAST).astype(np.uint8)
    if not edges.any():
        return False
    rules = ink.runs(edges, (1, _MIN_RULE)) | ink.runs(edges, (_MIN_RULE, 1))
    outlines, _ = cv2.findContours(edges - rules, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return any(min(cv2.boundingRect(each)[2:]) >= _MIN_MARK for each in outlines)


def _is_unknown(character: str) -> bool:
    return character == "\ufffd" or unicodedata.category(character) in ("Cc", "Co", "Cn")


def _is_symbol(word: LayerWord) -> bool:
    """Word processors draw bullets from a symbol font, with codes for private use."""
    return len(word.text) == 1 and unicodedata.category(word.text) == "Co"


def _runs(words: Sequence[LayerWord]) -> list[Sequence[LayerWord]]:
    """Split the words wherever one is not next to the one before."""
    if not words:
        return []
    corners = np.array([word.line_box for word in words]) @ [1, 1j]
    before, down = corners[:-1], corners[:-1, 3] - corners[:-1, 0]
    height = np.where(down, np.abs(down), 1)
    # Each word's corners, along and down from the top left of the word before it.
    start, end, _, foot = (corners[1:].T - before[:, 0]) * 1j * down.conj() / height
    gap = np.maximum(start.real - np.abs(before[:, 1] - before[:, 0]), -end.real)
    overlap = np.minimum(height, foot.imag) - np.maximum(0, start.imag)
    shorter = np.minimum(height, (foot - start).imag)
    is_level = (overlap > shorter / 2) & (shorter > 0)
    is_parallel = np.abs((end - start).imag) <= 0.1 * (end - start).real
    cuts = np.flatnonzero(~(is_level & is_parallel & (gap < _MAX_GAP * height))) + 1
    return [words[first:last] for first, last in pairwise([0, *cuts.tolist(), len(words)])]


def _as_line(run: Sequence[LayerWord]) -> Line:
    (x, y), _, _, (foot_x, foot_y) = run[0].line_box.tolist()
    angle = math.atan2(x - foot_x, foot_y - y)
    xs, ys = (np.concatenate([word.line_box for word in run]) @ geometry.rotation(angle)).T.tolist()
    margin = _MARGIN * (max(ys) - min(ys))  # as a detected box has
    sides = [min(xs) - margin, min(ys) - margin, max(xs) + margin, max(ys) + margin]
    words = [Word(word.text.translate(_LIGATURES), 1.0, word.box) for word in run]
    text = "".join(" " * e.follows_space + word.text for e, word in zip(run, words, strict=True))
    box = geometry.from_bounds(sides, angle)
    return Line((), 1.0, box, known_text=text.strip(), known_words=words, is_own_text=True)


def _sample(words: Sequence[LayerWord]) -> Line | None:
    """A few neighbouring words, or None if the font has only bullets and the like."""
    run = max(_runs(words), key=lambda run: len({c for word in run for c in word.text}))
    lengths = np.cumsum([len(word.text) for word in run])
    line = _as_line(run[: int(np.searchsorted(lengths, _SAMPLE_CHARACTERS)) + 1])
    return line if len(line.text) > 2 else None


def _is_read(recogniser: Recogniser, page: Image, sample: Line, scale: float) -> bool:
    (line,) = recogniser.skim(page, [sample.box * scale])
    claimed, read = (
        unicodedata.normalize("NFKC", each.text).replace(" ", "").casefold()
        for each in (sample, line)
    )
    if SequenceMatcher(None, claimed, read).ratio() >= _MIN_LIKENESS:
        return True
    # The recogniser can't confirm a script that it does not know, but it may read another one.
    unknown = sum(each not in recogniser.known for each in claimed)
    is_other_script = unknown > len(claimed) / 5 or is_right_to_left(claimed)
    return is_other_script and not (line.score >= SURE and len(read) >= 0.7 * len(claimed))
