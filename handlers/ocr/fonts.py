"""Checks a PDF page's own text against what the page shows.

A font may draw the right letters and name the wrong ones, so the recogniser reads each of its
glyphs once in a document.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from statistics import median

import numpy as np
from PIL.Image import fromarray

from servekit.runtime import Image, LayerWord, TextLayer

from . import geometry, own_text
from .line import SURE, Line, is_wide
from .recognition import Recogniser
from .right_to_left import is_right_to_left

Glyph = tuple[str, int]  # a character, and the width of its ink

_SAMPLE_CHARACTERS = 16
_MIN_LIKENESS = 0.7
_KNOWN_SHARE = 0.8  # of a font's outlines, from which on it counts as one that has been checked
_MOST_UNKNOWN = 0.05  # the share of words that are partly covered, or have unnamed characters
_CLEAR = 0.8  # the score from which a letter counts against a glyph
_WITNESSES = 3  # words in which a glyph must be misread, if it is in so many
_LOOKALIKES = str.maketrans("0\u03bf1|i!", "oollll")


@dataclass
class CheckedFont:
    outlines: set[tuple[str, int]]  # each page has its own copy of a font, and these identify it
    glyphs: set[Glyph] = field(default_factory=set)
    wrong: set[Glyph] = field(default_factory=set)


def corrections(
    recogniser: Recogniser, layer: TextLayer, page: Callable[[], Image], checked: list[CheckedFont]
) -> dict[bytes, Line] | None:
    """Return the reading of each misnamed or partly covered word, by the bytes of its box, or None
    if the page's text is garbage. `checked` holds the document's fonts, and gains this page's."""
    by_font: defaultdict[str, list[LayerWord]] = defaultdict(list)
    for word in (shown := own_text.to_be_read([each for each in layer.words if each.is_shown])):
        by_font[word.font].append(word)
    unknown = set(filter(_is_unknown, set("".join(word.text for word in shown))))
    misnamed = [e for e in shown if e.is_partly_shown or not unknown.isdisjoint(e.text)]
    if len(misnamed) > _MOST_UNKNOWN * len(shown):
        return None
    reader = _Reader(recogniser, layer, page)
    large = 2 * median(word.size for word in shown) if shown else 0
    for name, words in by_font.items():
        outlines = layer.fonts[name]
        alike = (e for e in checked if len(outlines & e.outlines) >= _KNOWN_SHARE * len(outlines))
        if not (font := next(alike, None)):
            font = CheckedFont({each for each in outlines if each[1] >= 0})
            if sample := _sample(words):
                if not reader.confirms(sample):
                    return None
                checked.append(font)
        legible = [e for e in words if e.size <= large or not _lies_across_text(e, shown)]
        _check_glyphs(reader, legible, font)
        if font.wrong:
            misnamed += [each for each in words if font.wrong.intersection(_glyphs(each))]
    if not misnamed:
        return {}
    lines = recogniser.read(page(), [own_text.as_line([each]).box for each in misnamed])
    if not all(each.text for each in lines):
        return None
    return {word.box.tobytes(): line for word, line in zip(misnamed, lines, strict=True)}


class _Reader:
    """Reads from the page's preview, and renders the page only where that disagrees."""

    def __init__(self, recogniser: Recogniser, layer: TextLayer, page: Callable[[], Image]) -> None:
        self.known, self._recogniser, self._layer, self._page = (
            recogniser.known,
            recogniser,
            layer,
            page,
        )

    def read(self, samples: Sequence[Line], is_sharp: bool) -> list[Line]:
        page = self._page() if is_sharp else fromarray(self._layer.preview)
        scale = 1 if is_sharp else page.width / self._layer.size[0]
        return self._recogniser.skim(page, [each.box * scale for each in samples])

    def confirms(self, sample: Line) -> bool:
        return any(self._is_read(sample, *self.read([sample], each)) for each in (False, True))

    def _is_read(self, sample: Line, line: Line) -> bool:
        claimed, read = (
            unicodedata.normalize("NFKC", each.text).replace(" ", "").casefold()
            for each in (sample, line)
        )
        if SequenceMatcher(None, claimed, read).ratio() >= _MIN_LIKENESS:
            return True
        # The recogniser can't confirm a script that it does not know, but it may read another one.
        unknown = sum(each not in self.known for each in claimed)
        is_other_script = unknown > len(claimed) / 5 or is_right_to_left(claimed)
        return is_other_script and not (line.score >= SURE and len(read) >= 0.7 * len(claimed))


def _lies_across_text(word: LayerWord, words: Sequence[LayerWord]) -> bool:
    """A watermark does, and the recogniser misreads it however right its font is."""
    return any(e is not word and geometry.contains(word.box, e.box.mean(axis=0)) for e in words)


def _check_glyphs(reader: _Reader, words: Sequence[LayerWord], font: CheckedFont) -> None:
    """Chinese has too many glyphs to read them all, and a lone character reads too poorly."""
    holders: defaultdict[Glyph, dict[str, LayerWord]] = defaultdict(dict)
    known = {c for word in words for c in word.text if c in reader.known and not is_wide(c)}
    for word in words:
        if len(word.text) == len(word.widths) > 1 and known.issuperset(word.text):
            for glyph in _glyphs(word):
                if glyph not in font.glyphs:
                    holders[glyph].setdefault(word.text, word)
    samples, unread = [], set(holders)
    for glyph in sorted(holders, key=lambda each: len(holders[each])):
        if glyph in unread:
            samples.append(
                max(holders[glyph].values(), key=lambda e: len(unread & set(_glyphs(e))))
            )
            unread.difference_update(_glyphs(samples[-1]))
    for glyph in holders.keys() & set().union(*_misread(reader, samples, is_sharp=False)):
        witnesses = sorted(holders[glyph].values(), key=lambda e: -len(e.text))[:_WITNESSES]
        if all(glyph in each for each in _misread(reader, witnesses, is_sharp=True)):
            font.wrong.add(glyph)
    font.glyphs.update(holders)


def _glyphs(word: LayerWord) -> list[Glyph]:
    return list(zip(word.text, word.widths, strict=False))


def _misread(reader: _Reader, words: Sequence[LayerWord], is_sharp: bool) -> Iterator[set[Glyph]]:
    """For each word, the glyphs in whose place the recogniser sees other letters or digits."""
    lines = reader.read([own_text.as_line([each]) for each in words], is_sharp) if words else []
    for word, line in zip(words, lines, strict=True):
        claimed = [(letter, glyph) for glyph in _glyphs(word) for letter in _folded(glyph[0])]
        read = [(letter, e.score) for e in line.places for letter in _folded(e.character)]
        matcher = SequenceMatcher(None, [e[0] for e in claimed], [e[0] for e in read], False)
        wrong: set[Glyph] = set()
        for kind, first, last, start, end in matcher.get_opcodes():
            is_sure = all(letter.isalnum() and score >= _CLEAR for letter, score in read[start:end])
            if kind == "replace" and (is_sure or not is_sharp):
                wrong.update(glyph for _, glyph in claimed[first:last])
            elif kind == "insert" and is_sure:  # a ligature that names one letter, or none
                wrong.update(glyph for _, glyph in claimed[max(0, first - 1) : first + 1])
        yield wrong


def _folded(character: str) -> str:
    """Without what the recogniser may miss in a right glyph: its case, accent and lookalikes."""
    plain = unicodedata.normalize("NFKD", character.casefold()).translate(_LOOKALIKES)
    return "".join(each for each in plain if not (each.isspace() or unicodedata.combining(each)))


def _is_unknown(character: str) -> bool:
    return character == "\ufffd" or unicodedata.category(character) in ("Cc", "Co", "Cn")


def _sample(words: Sequence[LayerWord]) -> Line | None:
    """A few neighbouring words, or None if the font has only bullets and the like."""
    run = max(own_text.runs(words), key=lambda run: len({c for word in run for c in word.text}))
    lengths = np.cumsum([len(word.text) for word in run])
    line = own_text.as_line(run[: int(np.searchsorted(lengths, _SAMPLE_CHARACTERS)) + 1])
    return line if len(line.text) > 2 else None
