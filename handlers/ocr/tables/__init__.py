"""Finds a page's tables, ruled or not, and gives each as rows of cells.

All stages work on the levelled page, and measure in `unit`s: the usual height of a line's box.
"""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from servekit.runtime import Image, NDArray

from .. import geometry
from ..line import Line, Word
from .areas import Area, ruled_areas, unruled_areas
from .columns import find_boundaries
from .phrases import Bounds, in_levels, phrases_of
from .prose import running_text
from .rows import Cells, in_cells, join_wrapped
from .rules import Rules, find_rules

_MIN_FILL = 0.25  # an emptier grid is a chart or a blank form


class Table(NamedTuple):
    box: NDArray
    rows: list[list[str]]


def find_tables(
    image: Image, size: tuple[int, int], lines: Sequence[tuple[Line, list[Word]]], angle: float
) -> list[Table]:
    """`size` is the page's, which the boxes refer to. `image` may be smaller."""
    lines = [(line, words) for line, words in lines if words]
    if len(lines) < 2:
        return []
    unit = max(1.0, median(geometry.thickness(line.box) for line, _ in lines))
    rules = find_rules(image, size, [word.box for _, words in lines for word in words], angle, unit)
    phrases = [each for line in lines for each in phrases_of(*line, angle, unit, rules)]

    tables = []
    for area in ruled_areas(phrases, rules):
        if table := _read(area, rules, angle, unit):
            tables.append(table)
            phrases = [each for each in phrases if each not in area.phrases]
    prose = running_text(phrases, unit)
    for area in unruled_areas(in_levels([each for each in phrases if each not in prose]), unit):
        if table := _read(area, rules, angle, unit):
            tables.append(table)
    return sorted(tables, key=lambda table: tuple(geometry.bounds(table.box, angle)[1::-1]))


def _read(area: Area, rules: Rules, angle: float, unit: float) -> Table | None:
    levels = in_levels(area.phrases)
    bounds = area.frame or Bounds.around(area.phrases)
    boundaries = find_boundaries(levels, bounds, rules.dividing_columns(bounds), unit)
    rows = join_wrapped(in_cells(levels, boundaries), rules.dividing_rows(bounds), area.frame, unit)
    if not (boundaries and _is_table(rows, is_ruled=area.frame is not None)):
        return None
    texts = [[cell.text if cell else "" for cell in row] for row in rows]
    return Table(geometry.from_bounds(bounds, angle), texts)


def _is_table(rows: Sequence[Cells], is_ruled: bool) -> bool:
    """Whether the rows are more than a list, a pair of headings, or two columns of prose."""
    filled = [sum(cell is not None for cell in row) for row in rows]
    width, full_rows = len(rows[0]), sum(count > 1 for count in filled)
    if full_rows < (2 if is_ruled or width > 2 else 3):
        return False
    if is_ruled:
        return sum(filled) >= _MIN_FILL * width * len(rows)
    columns = [[cell for cell in column if cell] for column in zip(*rows, strict=True)]
    columns = [each for each in columns if not all(cell.is_list_marker for cell in each)]
    is_prose = all(2 * sum(cell.is_wordy for cell in each) >= len(each) for each in columns)
    return len(columns) > 1 and not is_prose
