"""Groups a page's rows of text into headings, paragraphs, list items and tables."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import Any

import cv2
import numpy as np

from servekit.runtime import Image, NDArray

from . import crops, geometry, ink
from .letters import Letters
from .line import Line, Word, is_unspaced
from .tables import Table

Json = dict[str, Any]

_BULLET = re.compile(
    r"[\u2022\u25aa\u25cf\u25a0\u25e6\u25cb\u00b7\u27a2\u25ba\u2023] ?|[-*\u2013] (?=[^\W\d])"
)
_NUMBER = re.compile(r"(\d{1,3})[.)] (?=\D)")
_CAP_HEIGHT = 0.7  # in font sizes
_USUAL_STROKE, _BOLD_STROKE = 0.12, 0.2  # in heights of a capital letter
_SAME_SIZE, _SAME_WEIGHT = 1.17, 1.3

# In font sizes.
_MAX_PITCH, _MAX_WRAPPED_PITCH = 1.7, 2.5
_INDENT = 0.7


@dataclass
class _Row:
    text: str
    left: float
    right: float
    middle: float
    size: float
    weight: float  # the strokes' width
    marker: str | None = None  # of a list's item: "-", or its number

    def has_room_for(self, row: "_Row", right: float) -> bool:
        first = 1 if is_unspaced(row.text[0]) else len(row.text.split()[0]) + 1
        return self.right + (row.right - row.left) * first / len(row.text) < right - 2.5 * self.size


@dataclass
class BlockFinder:
    image: Image
    size: tuple[int, int]
    angle: float
    words: Mapping[Line, Sequence[Word]]
    bullets: Sequence[NDArray]  # the boxes of a PDF's symbols

    def find(self, rows: Sequence[Sequence[Line]], tables: Sequence[Table]) -> list[Json]:
        """A table stands where its first word does."""
        owners = {word: number for number, table in enumerate(tables) for word in table.words}
        blocks: list[Json] = []
        waiting, placed = list[_Row](), set[int]()
        for lines in rows:
            found = {owners[word] for line in lines for word in self.words[line] if word in owners}
            for number in sorted(found - placed):
                table = tables[number]
                blocks += _paragraphs(waiting)
                blocks.append(
                    {"rows": table.rows, "header_rows": table.header_rows, "spans": table.spans}
                )
                waiting, placed = [], placed | {number}
            texts = {line: self._text(line, owners) for line in lines}
            if texts := {line: text for line, text in texts.items() if text}:
                waiting.append(self._row(texts))
        return blocks + list(_paragraphs(waiting))

    def _text(self, line: Line, taken: Mapping[Word, int]) -> str:
        rest = [word.text for word in self.words[line] if word not in taken]
        return line.text if len(rest) == len(self.words[line]) else " ".join(rest)

    def _row(self, texts: Mapping[Line, str]) -> _Row:
        bounds = np.array([geometry.bounds(line.box, self.angle) for line in texts])
        longest, text = max(texts, key=lambda line: len(texts[line])), " ".join(texts.values())
        row = _Row(
            text,
            bounds[:, 0].min(),
            bounds[:, 2].max(),
            bounds[:, 1::2].mean(),
            *self._style(longest),
        )
        if (bullet := _BULLET.match(text)) and text[bullet.end() :]:
            row.marker, row.text = "-", text[bullet.end() :]
        elif number := _NUMBER.match(text):
            row.marker = number[0]
        elif self._has_bullet(next(iter(texts))):
            row.marker = "-"
        return row

    def _style(self, line: Line) -> tuple[float, float]:
        if words := [each for each in line.known_words if each.size]:
            is_bold = all(each.is_bold for each in words if any(map(str.isalnum, each.text)))
            return median(each.size for each in words), _BOLD_STROKE if is_bold else _USUAL_STROKE
        if not (line.places and (letters := Letters(self.image, line)).standing):
            return 0.75 * geometry.height(line.box), _USUAL_STROKE
        # A stroke's width is its area over half its outline.
        shades = np.minimum(letters.contrast / letters.strongest, 1).astype(np.float32)
        outline = np.hypot(*np.gradient(shades)).sum()
        return letters.cap * letters.scale / _CAP_HEIGHT, 2 * float(
            shades.sum() / outline
        ) / letters.cap

    def _has_bullet(self, line: Line) -> bool:
        """A bullet may be a symbol with no character, a drawing, or too small to be detected."""
        reach = geometry.section(line.box, -2 / max(0.5, geometry.aspect(line.box)), 0)
        if any(geometry.contains(reach, each.mean(axis=0)) for each in self.bullets):
            return True
        grey = crops.cut_grey(self.image, reach * self.image.width / self.size[0], 64, 32)
        marks = ink.find_marks(cv2.absdiff(grey, np.full_like(grey, ink.quantile(grey, 0.5))), 80)
        if len(marks.areas) != 1 or marks.bounds[0, 2] > 62:
            return False
        wide, tall = marks.widths[0], marks.heights[0]
        return bool(4 <= tall <= 15 and abs(wide - tall) <= 2 and abs(marks.centres[0, 1] - 16) < 4)


def _paragraphs(rows: Sequence[_Row]) -> Iterator[Json]:
    """Each has `lines`, which are the pieces of text between its forced line breaks."""
    for stanza in _stanzas(rows):
        right = max(row.right for row in stanza)
        groups = [[[stanza[0]]]]
        for above, row in pairwise(stanza):
            if _is_wrapped(above, row, right, groups[-1][0][0]):
                groups[-1][-1].append(row)
            elif (
                row.marker
                or groups[-1][0][0].marker
                or groups[-1][-1][1:]
                or row.middle - above.middle > _MAX_PITCH * row.size
            ):
                groups.append([[row]])
            else:
                groups[-1].append([row])
        for group in groups:
            own = [row for line in group for row in line]
            yield {
                "lines": [[row.text for row in line] for line in group],
                "marker": own[0].marker,
                "indent": float(own[0].left / own[0].size),
                "size": float(median(row.size for row in own)),
                "weight": fmean(row.weight for row in own),
            }


def _stanzas(rows: Sequence[_Row]) -> list[list[_Row]]:
    """Rows of one style, each just below the one before."""
    stanzas: list[list[_Row]] = []
    for above, row in zip([None, *rows], rows, strict=False):
        if above and _follows(above, row, stanzas[-1]):
            stanzas[-1].append(row)
        else:
            stanzas.append([row])
    return stanzas


def _follows(above: _Row, row: _Row, stanza: Sequence[_Row]) -> bool:
    runs_on, pitch = row.text[0].islower() and not row.marker, row.middle - above.middle
    size, weight = (
        max(a, b) / max(1e-6, min(a, b))
        for a, b in ((above.size, row.size), (above.weight, row.weight))
    )
    is_alike = size < _SAME_SIZE ** (1 + runs_on) and (runs_on or weight < _SAME_WEIGHT)
    most = 1.2 * (above.middle - stanza[-2].middle) if stanza[1:] else _MAX_WRAPPED_PITCH * row.size
    if not stanza[1:] and not runs_on and above.text[-1] in ".:":
        most = _MAX_PITCH * row.size
    return is_alike and 0 < pitch < most and row.left < above.right and above.left < row.right


def _is_wrapped(above: _Row, row: _Row, right: float, first: _Row) -> bool:
    """Whether a row goes on with the text above it, which had reached its margin."""
    is_indented = row.left - above.left > _INDENT * row.size
    if row.marker == "-" or (
        row.marker and (first.marker or above.text[-1] in ".:" or above.has_room_for(row, right))
    ):
        return False
    if first.marker:
        return (
            row.left - first.left > _INDENT * row.size / 2
            or row.text[0].islower()
            or (
                above.text[-1].islower()
                and above.right - above.left > 10 * above.size
                and not above.has_room_for(row, right)
            )
        )
    if is_indented and above.text[-1] in ".!?\u3002":
        return False
    is_long = above.right - above.left > 15 * above.size and not above.text[-1].isdigit()
    is_open = row.text[0].islower() or above.text[-1] in ",-"
    return (is_open and " " in above.text) or (is_long and not above.has_room_for(row, right))
