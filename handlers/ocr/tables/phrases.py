"""Phrases: runs of words with no wide gap or rule between them. A cell has one for each line."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from .. import geometry
from ..line import Line, Word, is_unspaced
from .bounds import Bounds
from .rules import Rules

Level = list["Phrase"]

MAX_ROW_PITCH = 3.4  # in units
_MAX_SPACE = 0.65  # in the line's heights
_WIDE_SPACE = 1.5  # times the page's usual one
_MARKER = re.compile(r"\W|o|\(?(\d{1,2}|[a-zA-Z]|[ivx]{1,4})[.)]|\d(\.\d{1,2})*\.?")
_BULLETS = "\u2022\u25aa\u25cf\u25a0\u25e6\u00b7\u27a2\u25ba"
_AMOUNT = r"[-+$\u2212\u20ac\u00a3]?\d[\d.,]*%?"
# Two amounts, unless they may be one with a space between its thousands.
_TWO_AMOUNTS = re.compile(rf"(?=.*\d[.,]\d)(?!\D?\d{{1,3}} \d{{3}}\b){_AMOUNT}(?<![.,]) {_AMOUNT}")
_PRICE = re.compile(r"\D{0,4}[\d.,]*\d[.,]\d\d\D{0,3}")
_YEAR = re.compile(r"(?<![\d.,])(19|20)\d\d(?![\d]|[.,]\d)")
_CURRENCIES = ("$", "\u20ac", "\u00a3", "\u00a5")


class Span(NamedTuple):
    """A word, with the extent of its ink across the page."""

    text: str
    left: float
    right: float
    sources: Sequence[Word]
    is_loose: bool = False  # whether more than a space lies before it

    @property
    def is_figure(self) -> bool:
        return _is_figure(self.text)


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
        return _is_figure(self.text)

    @property
    def is_value(self) -> bool:
        """Whether the phrase is a figure, other than a year or a date, which may head a column."""
        return self.is_figure and not _YEAR.search(self.text)

    @property
    def is_amount(self) -> bool:
        return bool(_PRICE.fullmatch(self.text))

    @property
    def is_bold(self) -> bool:
        return all(word.is_bold for each in self.words for word in each.sources)

    @property
    def centre(self) -> float:
        return (self.left + self.right) / 2

    @property
    def is_list_marker(self) -> bool:
        return bool(_MARKER.fullmatch(self.text))

    @property
    def may_continue_a_sentence(self) -> bool:
        first = self.text[0]
        return (first in "(&" and not self.is_list_marker) or (
            first.isalpha() and not first.isupper()
        )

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
    lines: Sequence[tuple[Line, list[Word]]], angle: float, unit: float, rules: Rules
) -> list[Phrase]:
    level = [e for e in lines if math.cos(geometry.direction(e[0].box) - angle) >= 0.9]
    spans = [
        [_as_span(e, angle) for e in words if not (e.is_rule or e.text == "|")]
        for _, words in level
    ]
    gaps = [_gap(a, b) for own in spans for a, b in pairwise(own) if a.text[-1].isalpha()]
    space = median(gaps) if len(gaps) > 5 else 0.25 * unit
    phrases = _turned_phrases([each for each in lines if each not in level], angle, unit)
    for (line, _), own in zip(level, spans, strict=True):
        _, top, _, bottom = geometry.bounds(line.box, angle).tolist()
        height, groups = max(unit, bottom - top), [own[:1]]
        loose = _WIDE_SPACE * space * height / unit
        for last, span in pairwise(own):
            most = _MAX_SPACE * height
            if last.is_figure and span.is_figure:
                most = 0 if _TWO_AMOUNTS.fullmatch(f"{last.text} {span.text}") else min(most, loose)
            start, end = min(last.right, span.right), max(last.left, span.left)
            if not most or end - start >= most or rules.divides(start, end, (top + bottom) / 2):
                groups.append([])
            groups[-1].append(span._replace(is_loose=end - start > loose))
        phrases += [Phrase(group, top, bottom) for group in groups if group]
    return phrases


def _turned_phrases(
    lines: Sequence[tuple[Line, list[Word]]], angle: float, unit: float
) -> list[Phrase]:
    """Such as a column's upright heading, which counts as standing on its lower end."""
    phrases = []
    for line, words in lines:
        left, top, right, bottom = geometry.bounds(line.box, angle).tolist()
        span = Span(line.text, left + 0.15 * unit, right - 0.15 * unit, words)
        phrases.append(Phrase([span], max(top, bottom - unit), bottom))
    return phrases


def _as_span(word: Word, angle: float) -> Span:
    left, _, right, _ = geometry.bounds(word.box, angle).tolist()
    return Span(word.text, left, right, [word])


def _gap(one: Span, other: Span) -> float:
    return max(one.left, other.left) - min(one.right, other.right)


def _is_figure(text: str) -> bool:
    return sum(map(str.isdigit, text)) > sum(map(str.isalpha, text))


def in_levels(phrases: Iterable[Phrase]) -> list[list[Phrase]]:
    """Group the phrases that stand side by side, from the top down and from left to right."""
    levels: list[list[Phrase]] = []
    for phrase in sorted(phrases, key=lambda each: each.middle):
        if levels and phrase.is_level_with(levels[-1][len(levels[-1]) // 2]):
            levels[-1].append(phrase)
        else:
            levels.append([phrase])
    return [_with_signs_joined(sorted(e, key=lambda each: each.left)) for e in levels]


def middle_of(level: Iterable[Phrase | None]) -> float:
    return median(each.middle for each in level if each)


def _with_signs_joined(level: list[Phrase]) -> list[Phrase]:
    """Accounts put a currency's sign at the left of a cell, and its amount at the right. A bullet
    also stands apart from its text."""
    joined: list[Phrase] = []
    for phrase in level:
        last = joined[-1].text if joined else " "
        is_near = bool(joined) and phrase.left - joined[-1].right < 2 * (phrase.bottom - phrase.top)
        if (last in _CURRENCIES and phrase.is_figure) or (
            last in _BULLETS and is_near and phrase.text[0].isalpha()
        ):
            phrase = joined.pop().followed_by(phrase)
        joined.append(phrase)
    return joined
