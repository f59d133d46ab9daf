"""Phrases: runs of words with no wide gap or rule between them. A cell has one for each line."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import TYPE_CHECKING, NamedTuple, Self

from .. import geometry
from ..line import Line, Word, is_unspaced

if TYPE_CHECKING:
    from .rules import Rules

MAX_ROW_PITCH = 3.4  # in units
_MAX_SPACE = 0.65  # in the line's heights
_MARKER = re.compile(r"\W|o|\(?(\d{1,2}|[a-zA-Z]|[ivx]{1,4})[.)]")
_LEADER = re.compile(r"[.\u00b7\u2026_]{3,}|\|")
_CURRENCIES = ("$", "\u20ac", "\u00a3", "\u00a5")


class Bounds(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def around(cls, phrases: Iterable["Phrase"]) -> Self:
        lefts, tops, rights, bottoms = zip(*(each.bounds for each in phrases), strict=True)
        return cls(min(lefts), min(tops), max(rights), max(bottoms))


class Span(NamedTuple):
    """A word, with the extent of its ink across the page."""

    text: str
    left: float
    right: float


@dataclass(frozen=True, eq=False)
class Phrase:
    words: Sequence[Span]  # in reading order
    top: float
    bottom: float

    @cached_property
    def left(self) -> float:
        return min(word.left for word in self.words)

    @cached_property
    def right(self) -> float:
        return max(word.right for word in self.words)

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.left, self.top, self.right, self.bottom)

    @cached_property
    def text(self) -> str:
        text = ""
        for word in self.words:
            is_joined = not text or is_unspaced(text[-1]) or is_unspaced(word.text[0])
            text += word.text if is_joined else f" {word.text}"
        return text

    @cached_property
    def is_wordy(self) -> bool:
        is_long = self.text.count(" ") >= 3 or sum(map(is_unspaced, self.text)) >= 10
        return is_long and sum(map(str.isalpha, self.text)) >= 0.6 * len(self.text)

    @cached_property
    def is_figure(self) -> bool:
        return sum(map(str.isdigit, self.text)) > sum(map(str.isalpha, self.text))

    @property
    def is_list_marker(self) -> bool:
        return bool(_MARKER.fullmatch(self.text))

    @property
    def may_continue_a_sentence(self) -> bool:
        return self.text[0].isalpha() and not self.text[0].isupper()

    def is_level_with(self, other: "Phrase") -> bool:
        lower = min(self.bottom - self.top, other.bottom - other.top)
        return abs(self.middle - other.middle) < 0.28 * lower

    def has_room_for(self, word: Span, width: float, unit: float) -> bool:
        """Whether a word would have fitted after this phrase, on a line of this width."""
        return self.right - self.left + word.right - word.left + 0.2 * unit <= width

    def followed_by(self, other: "Phrase") -> "Phrase":
        top, bottom = min(self.top, other.top), max(self.bottom, other.bottom)
        return Phrase([*self.words, *other.words], top, bottom)


def phrases_of(
    line: Line, words: Sequence[Word], angle: float, unit: float, rules: "Rules"
) -> list[Phrase]:
    if math.cos(geometry.direction(line.box) - angle) < 0.9:  # such as a column's upright heading
        left, top, right, bottom = geometry.bounds(line.box, angle).tolist()
        return [Phrase([Span(line.text, left, right)], max(top, bottom - unit), bottom)]
    _, top, _, bottom = geometry.bounds(line.box, angle).tolist()
    groups: list[list[Span]] = []
    for word in (each for each in words if not _LEADER.fullmatch(each.text)):
        left, _, right, _ = geometry.bounds(word.box, angle).tolist()
        span = Span(word.text, left, right)
        if groups:
            last = groups[-1][-1]
            start, end = min(last.right, right), max(last.left, left)
            is_near = end - start < _MAX_SPACE * max(unit, bottom - top)
            if is_near and not rules.divides(start, end, (top + bottom) / 2):
                groups[-1].append(span)
                continue
        groups.append([span])
    return [Phrase(group, top, bottom) for group in groups]


def in_levels(phrases: Iterable[Phrase]) -> list[list[Phrase]]:
    """Group the phrases that stand side by side, from the top down and from left to right."""
    levels: list[list[Phrase]] = []
    for phrase in sorted(phrases, key=lambda each: each.middle):
        if levels and phrase.is_level_with(levels[-1][len(levels[-1]) // 2]):
            levels[-1].append(phrase)
        else:
            levels.append([phrase])
    return [_with_currencies_joined(sorted(e, key=lambda each: each.left)) for e in levels]


def middle_of(level: Iterable[Phrase | None]) -> float:
    return median(each.middle for each in level if each)


def _with_currencies_joined(level: list[Phrase]) -> list[Phrase]:
    """Accounts put the sign at the left of a cell, and its amount at the right."""
    joined: list[Phrase] = []
    for phrase in level:
        if joined and joined[-1].text in _CURRENCIES and phrase.is_figure:
            phrase = joined.pop().followed_by(phrase)
        joined.append(phrase)
    return joined
