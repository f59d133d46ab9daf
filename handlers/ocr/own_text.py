"""A PDF page's own text, as lines."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise

import cv2
import numpy as np

from servekit.runtime import LayerWord, TextLayer

from . import geometry, ink
from .leaders import MIN_DOTS
from .line import Line, Word

_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_MAX_GAP, _MAX_DOT_GAP = 0.9, 1.1  # within a line and a leader, in line heights
_MARGIN = 0.1
_LEADER = re.compile(rf"[.\u00b7]{{{MIN_DOTS},}}|[.\u2026]*\u2026[.\u2026]+")

# In the preview's pixels, which are about 0.01 inch.
_MIN_RULE = 18
_MIN_MARK = 4
_EDGE_CONTRAST = 24  # of 255


def lines_of(words: Sequence[LayerWord]) -> list[Line]:
    return [as_line(run) for run in runs(to_be_read(words))]


def corrected(line: Line, readings: Mapping[bytes, Line]) -> Line:
    """Put OCR's readings in place of some words. Their line then counts as read by OCR."""
    if not (readings and any(word.box.tobytes() in readings for word in line.known_words)):
        return line
    words, text, rest = [], "", line.text
    for word in line.known_words:
        before, _, rest = rest.partition(word.text)
        read = readings.get(word.box.tobytes())
        words.append(replace(word, text=read.text, score=read.score) if read else word)
        text += before + words[-1].text
    score = min(word.score for word in words)
    return replace(line, known_text=text, known_words=words, score=score, is_own_text=False)


def to_be_read(words: Sequence[LayerWord]) -> list[LayerWord]:
    return [word for word in _without_leaders(words) if not is_symbol(word)]


def has_other_marks(layer: TextLayer) -> bool:
    """Whether the page shows more than its text, rules and plain shading. That may be text too."""
    change = cv2.morphologyEx(layer.rest, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))
    edges = (change > _EDGE_CONTRAST).astype(np.uint8)
    if not edges.any():
        return False
    rules = ink.runs(edges, (1, _MIN_RULE)) | ink.runs(edges, (_MIN_RULE, 1))
    outlines, _ = cv2.findContours(edges - rules, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return any(min(cv2.boundingRect(each)[2:]) >= _MIN_MARK for each in outlines)


def _without_leaders(words: Sequence[LayerWord]) -> list[LayerWord]:
    """A leader's dots are words of their own, or part of the words that they join."""
    kept: list[LayerWord] = []
    for is_dots, group in groupby(words, lambda word: not word.text.strip(".\u00b7\u2026")):
        for run in runs(list(group), _MAX_DOT_GAP) if is_dots else [list(group)]:
            if not (is_dots and _LEADER.search("".join(word.text for word in run))):
                for word in run:
                    kept += _around_leaders(word) if _LEADER.search(word.text) else [word]
            elif kept and run[1:] and kept[-1].text.endswith("."):  # which may be the first dot
                step = run[1].box[2] - run[0].box[2]
                if math.isclose(
                    (run[0].box[2] - kept[-1].box[2]) @ step, step @ step, rel_tol=0.05
                ):
                    kept[-1] = kept[-1]._replace(text=kept[-1].text[:-1] or ".")
    return kept


def _around_leaders(word: LayerWord) -> Iterator[LayerWord]:
    # Each character takes the width of its ink, and an equal share of the rest.
    inks = (
        np.resize(word.widths, len(word.text)) / 1000 * word.size / max(1, geometry.width(word.box))
    )
    edges = np.append(0, np.cumsum(inks + (1 - inks.sum()) / len(inks)))
    cuts = [0, *(n for each in _LEADER.finditer(word.text) for n in each.span()), len(word.text)]
    for start, end in zip(cuts[::2], cuts[1::2], strict=True):
        if start < end:
            box, whole = (
                geometry.section(e, *edges[[start, end]]) for e in (word.box, word.line_box)
            )
            yield word._replace(
                text=word.text[start:end], box=box, line_box=whole, follows_space=True
            )


def is_symbol(word: LayerWord) -> bool:
    """Word processors draw bullets from a symbol font, with codes for private use."""
    return len(word.text) == 1 and unicodedata.category(word.text) == "Co"


def runs(words: Sequence[LayerWord], max_gap: float = _MAX_GAP) -> list[Sequence[LayerWord]]:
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
    cuts = np.flatnonzero(~(is_level & is_parallel & (gap < max_gap * height))) + 1
    return [words[first:last] for first, last in pairwise([0, *cuts.tolist(), len(words)])]


def as_line(run: Sequence[LayerWord]) -> Line:
    (x, y), _, _, (foot_x, foot_y) = run[0].line_box.tolist()
    angle = math.atan2(x - foot_x, foot_y - y)
    xs, ys = (np.concatenate([word.line_box for word in run]) @ geometry.rotation(angle)).T.tolist()
    margin = _MARGIN * (max(ys) - min(ys))  # as a detected box has
    sides = [min(xs) - margin, min(ys) - margin, max(xs) + margin, max(ys) + margin]
    words = [Word(e.text.translate(_LIGATURES), 1.0, e.box, e.size, e.is_bold) for e in run]
    text = "".join(" " * e.follows_space + word.text for e, word in zip(run, words, strict=True))
    box = geometry.from_bounds(sides, angle)
    return Line((), 1.0, box, known_text=text.strip(), known_words=words, is_own_text=True)
