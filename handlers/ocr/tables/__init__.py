"""Finds a page's tables, ruled or not, and gives each as rows of cells.

All stages work on the levelled page, and measure in `unit`s: the usual height of a line's box.
"""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from servekit.runtime import Image, NDArray

from .. import geometry
from ..layout import watermarks_in
from ..line import Line, Word
from . import areas
from .bounds import Bounds
from .cells import Cell, laid_out
from .columns import Columns
from .header import header_length, headings, is_unfinished
from .likeness import is_table
from .phrases import Phrase, middle_of, phrases_of
from .prose import running_text
from .rows import body_rows
from .rules import Rules, find_rules

_MOST_HEADER_BANDS = 3


class Table(NamedTuple):
    box: NDArray
    rows: list[list[str]]
    header_rows: int
    spans: list[dict[str, int]]
    words: set[Word]


def find_tables(
    image: Image, size: tuple[int, int], lines: Sequence[tuple[Line, list[Word]]], angle: float
) -> list[Table]:
    """`size` is the page's, which the boxes refer to. `image` may be smaller."""
    watermarks = watermarks_in([line for line, _ in lines], angle)
    lines = [(line, words) for line, words in lines if words and line not in watermarks]
    if len(lines) < 2:
        return []
    unit = max(1.0, median(geometry.thickness(line.box) for line, _ in lines))
    rules = find_rules(image, size, [word for _, words in lines for word in words], angle, unit)
    phrases, taken = phrases_of(lines, angle, unit, rules), set[Word]()
    tables = []
    for find in (areas.grids, areas.stacks, areas.aligned):
        phrases = [each for each in phrases if taken.isdisjoint(_words([each]))]
        prose = running_text(phrases, unit) if find is areas.aligned else set()
        for area in find([each for each in phrases if each not in prose], rules):
            is_free = taken.isdisjoint(_words([e for level in area.levels for e in level]))
            if is_free and (table := _read(area, rules, angle)):
                tables.append(table)
                taken |= table.words
    return sorted(tables, key=lambda table: tuple(geometry.bounds(table.box, angle)[1::-1]))


def _words(phrases: Sequence[Phrase]) -> set[Word]:
    return {word for phrase in phrases for span in phrase.words for word in span.sources}


def _read(area: areas.Area, rules: Rules, angle: float) -> Table | None:
    levels, phrases = area.levels, [each for level in area.levels for each in level]
    if sum(len(level) > 1 for level in levels) < 2:
        return None
    unit = max(1.0, median(each.bottom - each.top for each in phrases))
    bounds = area.frame or Bounds.around(phrases)
    across = rules.across_within(
        bounds._replace(top=middle_of(levels[0]), bottom=middle_of(levels[-1]))
    )
    length = header_length(levels, across, bounds)
    down = [e for e in rules.down_within(bounds) if area.frame or e.cover(*bounds[1::2]) > 0.5]
    columns = Columns(levels, length, bounds, down, unit)
    if len(columns) < 2:
        return None
    header = headings(levels[:length], columns, across, unit)
    for _ in range(_MOST_HEADER_BANDS):
        if not (is_unfinished(header) and sum(len(each) > 1 for each in levels[length:]) > 1):
            break
        if not (more := header_length(levels[length:], across, bounds)):
            break
        header = headings(levels[: (length := length + more)], columns, across, unit)
    depth = max((each.row + each.rows for each in header), default=0)
    within = [each for each in across if each.place > middle_of(levels[length])]
    rows = body_rows(
        list(map(columns.cells, levels[length:])), columns, within, bool(area.frame), unit
    )
    for cell in (body := [cell for row in rows for cell in row]):
        cell.row += depth
    if not is_table(cells := header + body, depth, bool(area.frame), unit):
        return None
    texts, spans = laid_out(cells, depth + len(rows), len(columns))
    depth = depth or int(_is_plain_heading(rows[0], len(columns)))
    return Table(geometry.from_bounds(bounds, angle), texts, depth, spans, _words(phrases))


def _is_plain_heading(row: Sequence[Cell], width: int) -> bool:
    """For a table whose rules and figures show no header. Two columns may be keys and values."""
    is_full = len(row) >= max(3, width - 1) and not any(each.phrase.is_value for each in row)
    return is_full or (len(row) > 1 and all(each.phrase.is_bold for each in row))
