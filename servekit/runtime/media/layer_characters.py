"""A PDF page's characters as a reader takes them, whatever tricks their typesetter used."""

import re
import unicodedata
from dataclasses import dataclass, fields
from functools import cache
from itertools import pairwise
from typing import Self

import numpy as np

from servekit.runtime.types import Json, NDArray

_UNKNOWN = 0xFFFD
_COLUMNS = 10  # that pdf_process/characters.py writes
_MAX_TURN = 0.1  # within a word, in radians
_COMBINING = dict(
    zip(
        map(ord, "`\u00b4\u02c6^\u02dc~\u00af\u02d8\u02d9\u00a8\u02da\u02dd\u02c7\u00b8\u02db"),
        "\u0300\u0301\u0302\u0302\u0303\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328",
        strict=True,
    )
) | {code: chr(code) for code in range(0x300, 0x329)}
_DOTTED = {0x131: "i", 0x237: "j"}
_RAISED = str.maketrans(
    "0123456789+-\u2212",
    "\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079\u207a\u207b\u207b",
)
_MOST_RAISED = 12  # characters
_LONG_NUMBER = re.compile(r"\d{4}|\d\.\d")  # which is no footnote's mark

# In font sizes.
_OVERPRINT = 0.12
_MIN_RAISE, _MAX_RAISE, _MIN_DROP, _MAX_DROP = 0.15, 0.6, 0.08, 0.35
_MIN_SCRIPT_SIZE, _MAX_SCRIPT_SIZE = 0.45, 0.86
_TOUCHING, _BESIDE = 0.32, 0.6


@dataclass
class Characters:
    """An array for each fact. Places are in points, along and up from the text's own direction."""

    code: NDArray  # a UTF-16 unit
    font: NDArray
    is_drawn: NDArray
    angle: NDArray
    size: NDArray
    is_bold: NDArray
    lacks_glyph: NDArray
    follows_space: NDArray
    left: NDArray
    bottom: NDArray
    right: NDArray
    top: NDArray
    baseline: NDArray

    @classmethod
    def read(cls, facts: Json, columns: bytes) -> Self | None:
        """Returns None for a page with nothing but spaces."""
        table = np.frombuffer(columns).reshape(_COLUMNS, -1)
        is_space = np.char.isspace(table[0].astype("u4").view("U1"))
        if not len(kept := np.flatnonzero((table[1] >= 0) & ~is_space)):
            return None
        code, run, is_unmapped, lacks_glyph, left, right, bottom, top, x, y = table[:, kept]
        font, is_drawn, angle, size, is_bold = np.array(facts["runs"])[run.astype(int)].T
        corners = turned(rectangles(left, bottom, right, top), -angle)
        (left, bottom), (right, top) = corners.min(axis=1).T, corners.max(axis=1).T
        each = cls(
            np.where(is_unmapped, _UNKNOWN, code).astype(int),
            *(font, is_drawn, angle, size, is_bold, lacks_glyph),
            np.append(True, np.diff(kept) > 1),
            *(left, bottom, right, top),
            y * np.cos(angle) - x * np.sin(angle),
        )
        each._merge_overprints()
        each._compose_accents()
        each._join_scripts()
        return each

    @property
    def gaps(self) -> NDArray:
        """From each character to the next, which may lie on either side, or infinity for one on
        another line."""
        gap = np.maximum(self.left[1:] - self.right[:-1], self.left[:-1] - self.right[1:])
        is_level = np.abs(np.diff(self.bottom)) < np.maximum(self.size[1:], self.size[:-1])
        is_alike = (np.abs(np.diff(self.angle)) < _MAX_TURN) & (np.diff(self.is_drawn) == 0)
        return np.where(is_level & is_alike, gap, np.inf)

    def _keep(self, chosen: NDArray) -> None:
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name)[chosen])

    def _merge_overprints(self) -> None:
        """Text may be drawn several times, a little apart, for a bold look or a shadow."""
        keys = self.code, self.is_drawn, self.angle.round(2), self.size.round(1)
        near, group = _OVERPRINT * self.size, np.zeros(len(self.code), int)
        for place in (self.baseline, self.left):  # part the like characters by one axis at a time
            order = np.lexsort((place, group, *keys))
            differs = np.diff(np.array([group, *keys])[:, order]).any(axis=0)
            starts = np.append(True, differs | (np.diff(place[order]) > near[order][1:]))
            group[order] = starts.cumsum() - 1
        _, firsts, counts = np.unique(group, return_index=True, return_counts=True)
        # A ligature's letters share one box, and an unmapped character may be any letter.
        first = firsts[group]
        is_ligature = (self.left == self.left[first]) & (np.arange(len(first)) == first + 1)
        is_copy = (np.arange(len(first)) != first) & ~is_ligature & (self.code != _UNKNOWN)
        if is_copy.any():
            self.is_bold = np.maximum(self.is_bold, counts[group] > 1)
            follows_copy = np.roll(is_copy, 1)[~is_copy]
            self._keep(~is_copy)
            # PDFium guessed these spaces from the step back to each copy.
            is_apart = np.append(True, self.gaps > _TOUCHING * self.size[1:])
            self.follows_space |= follows_copy & is_apart

    def _compose_accents(self) -> None:
        """TeX draws an accent by itself, over the letter before or after it."""
        is_composed = np.zeros(len(self.code), bool)
        for mark in np.flatnonzero(np.isin(self.code, list(_COMBINING))).tolist():
            middle = (self.left[mark] + self.right[mark]) / 2
            others = [n for n in (mark + 1, mark - 1) if 0 <= n < len(self.code)]
            for letter in sorted(
                others, key=lambda n: abs(self.left[n] + self.right[n] - 2 * middle)
            ):
                reach, code = _OVERPRINT * self.size[letter], int(self.code[letter])
                is_over = self.left[letter] - reach < middle < self.right[letter] + reach
                is_over &= abs(self.baseline[letter] - self.baseline[mark]) < self.size[letter] / 2
                both = _DOTTED.get(code, chr(code)) + _COMBINING[int(self.code[mark])]
                if is_over and len(composed := unicodedata.normalize("NFC", both)) == 1:
                    self.code[letter], is_composed[mark] = ord(composed), True
                    self.follows_space[letter] = self.follows_space[min(letter, mark)]
                    self.top[letter] = max(self.top[letter], self.top[mark])
                    self.bottom[letter] = min(self.bottom[letter], self.bottom[mark])
                    break
        # PDFium guesses a space or a new line from the step to an accent, and back.
        beside = (np.roll(is_composed, 1) | np.roll(is_composed, 2))[~is_composed]
        self._keep(~is_composed)
        self.follows_space &= ~(beside & np.append(False, self.gaps < 0.2 * self.size[1:]))

    def _join_scripts(self) -> None:
        """A footnote's mark or an exponent stays with its word, and never passes for a digit. It
        may be drawn at any time."""
        is_cut = (np.abs(np.diff(self.baseline)) > _MIN_DROP * self.size[1:]) | (
            self.gaps > self.size[1:]
        )
        larger = cache(
            lambda size: np.flatnonzero(
                (_MAX_SCRIPT_SIZE * self.size >= size) & (_MIN_SCRIPT_SIZE * self.size < size)
            )
        )
        order = np.arange(len(self.code), dtype=float)
        for start, end in pairwise([0, *(np.flatnonzero(is_cut) + 1).tolist(), len(self.code)]):
            if end - start > _MOST_RAISED or not len(hosts := larger(self.size[start])):
                continue
            if not self.is_drawn[start] or _LONG_NUMBER.search(
                "".join(map(chr, self.code[start:end]))
            ):
                continue
            size = self.size[hosts]
            rise = (self.baseline[start] - self.baseline[hosts]) / size
            after = (self.left[start] - self.right[hosts]) / size
            gap = np.maximum(after, (self.left[hosts] - self.right[end - 1]) / size)
            is_near = (
                (gap < _BESIDE)
                & (gap > -_TOUCHING)
                & (np.abs(self.angle[hosts] - self.angle[start]) < _MAX_TURN)
            )
            is_near &= (np.abs(rise) > _MIN_DROP) & (rise > -_MAX_DROP) & (rise < _MAX_RAISE)
            if not is_near.any():
                continue
            follows = is_near & (after == gap) & (gap < _TOUCHING)
            best = np.where(follows if follows.any() else is_near, gap, np.inf).argmin()
            if rise[best] > _MIN_RAISE:
                self.code[start:end] = [_RAISED.get(e, e) for e in self.code[start:end].tolist()]
            elif not chr(
                self.code[hosts[best]]
            ).isalpha():  # only then is a low digit no part of a number
                continue
            if follows[best]:
                order[start:end], self.follows_space[start] = hosts[best] + 0.5, False
        self._keep(order.argsort(kind="stable"))


def rectangles(left: NDArray, bottom: NDArray, right: NDArray, top: NDArray) -> NDArray:
    """Each rectangle's four corners, clockwise from the top left."""
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]]).transpose(2, 0, 1)


def turned(corners: NDArray, angles: NDArray) -> NDArray:
    cos, sin = np.cos(angles)[:, None], np.sin(angles)[:, None]
    x, y = corners[..., 0], corners[..., 1]
    return np.array([x * cos - y * sin, x * sin + y * cos]).transpose(1, 2, 0)
