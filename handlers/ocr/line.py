"""A line of text, as the OCR stages pass it to one another."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from servekit.runtime import NDArray

from . import geometry
from .right_to_left import logical_order

SURE = 0.97  # the recogniser gives upside-down text about 0.8
MIN_LONE_SCORE = 0.9
SIDEWAYS_MAJORITY = 3  # by which turned text must outnumber level text, to turn the page
_UNSURE = 0.8
_FEW_CHARACTERS = 4


class Place(NamedTuple):
    """A character, and where on its line the recogniser saw it."""

    character: str
    x: float  # as a share of the box's width
    score: float = 1.0


@dataclass(frozen=True, eq=False)
class Word:
    text: str
    score: float  # of its least certain character
    box: NDArray
    size: float = 0  # of a PDF's own font, in pixels
    is_bold: bool = False  # in a PDF's own text

    @property
    def is_rule(self) -> bool:
        """Whether the word is a rule that was typed."""
        return len(self.text) > 4 and not self.text.strip("-_=*\u2013\u2014\u2500")


@dataclass(frozen=True, eq=False)
class Line:
    places: Sequence[Place]  # from left to right
    score: float  # the mean probability of its characters
    box: NDArray
    is_incomplete: bool = False  # the box holds text that was not read
    known_text: str = ""  # from a PDF's text layer or a mark's shape, in place of a reading
    known_words: Sequence[Word] = ()  # from a PDF's text layer
    is_own_text: bool = False  # whether the PDF has this text already

    @cached_property
    def text(self) -> str:
        read = " ".join("".join(place.character for place in self.places).split())
        return self.known_text or logical_order(read)

    @property
    def is_speck(self) -> bool:
        """Whether the line is a stain, rule or texture, read as a few unsure characters."""
        if len(self.text) == 1 and not self.text.isdigit():
            return self.score < MIN_LONE_SCORE  # any arrow or bullet looks a little like a letter
        return not self.text or (len(self.text) <= _FEW_CHARACTERS and self.score < _UNSURE)

    @property
    def is_legible(self) -> bool:
        """Whether two or more characters are probably right. A single one reads well any way up."""
        return len(self.text) > 1 and self.score >= _UNSURE

    def blank(self) -> "Line":
        return Line((), self.score, self.box)


def main_angle(lines: Sequence[Line]) -> float:
    """Return the direction of most of the text, for lines whose boxes are exact."""
    counts: Counter[float] = Counter()
    for line in lines:
        angle = round(geometry.direction(line.box), 2)
        counts[angle] += len(line.text.split()) * (1 if angle else SIDEWAYS_MAJORITY)
    return max(counts, key=counts.__getitem__, default=0.0)


def is_unspaced(character: str) -> bool:
    """Whether a character is Chinese or Japanese. Korean has spaces between its words."""
    return is_wide(character) and not "\uac00" <= character <= "\ud7af"


def is_wide(character: str) -> bool:
    """Whether a character is Chinese, Japanese or Korean: square, and made of several parts."""
    return character >= "\u2e80"
