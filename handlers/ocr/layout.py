"""Reading order: columns one after the other, and the cells of a row on one line."""

import math
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from . import geometry
from .line import Line, is_wide
from .right_to_left import is_right_to_left

_MAX_LABEL_WORDS = 3
_MAX_LABEL_CHARACTERS = 24
_MIN_COLUMN_LINES = 3
_LARGE = 2  # times the usual height of a line
_MIN_GUTTER = 0.25  # in line heights, between boxes that already have a margin
_BLOCK_GAP = 1.0  # in line heights; more white space than this ends a block


class _Cell(NamedTuple):
    """A line with its bounds on the levelled page."""

    left: float
    right: float
    top: float
    bottom: float
    line: Line

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def is_prose(self) -> bool:
        """Whether the cells are running text, rather than a table's labels and figures."""
        text = self.line.text
        unspaced = sum(map(is_wide, text))
        wordy = (len(text) >= 14 and text.count(" ") >= 2) or unspaced >= 8
        return wordy and sum(map(str.isalpha, text)) >= 0.6 * len(text)


def in_rows(lines: Sequence[Line], angle: float) -> list[list[Line]]:
    """Return the rows in reading order, for a page whose text runs at `angle`.

    Sideways lines, such as a note in the margin, come last, unless they are a row of labels. A
    watermark comes after those.
    """
    if marks := watermarks_in(lines, angle):
        rest = [line for line in lines if line not in marks]
        return in_rows(rest, angle) + [[line] for line in marks]
    sideways = [line for line in lines if _is_sideways(line, angle)]
    if not sideways or are_labels(sideways, angle, beside=lines):
        return _in_rows(lines, angle)
    rows = _in_rows([line for line in lines if not _is_sideways(line, angle)], angle)
    for turn in (angle - math.pi / 2, angle + math.pi / 2):
        turned = [line for line in sideways if math.cos(geometry.direction(line.box) - turn) > 0]
        rows += _in_rows(turned, turn)
    return rows


def watermarks_in(lines: Sequence[Line], angle: float) -> list[Line]:
    """The large lines that are slanted, or lie across other lines."""
    if len(lines) < 3:
        return []
    least = _LARGE * median(geometry.thickness(line.box) for line in lines)
    return [
        line
        for line in lines
        if geometry.thickness(line.box) > least
        and (
            abs(math.sin(2 * (geometry.direction(line.box) - angle))) > 0.3
            or sum(
                geometry.contains(geometry.trimmed(line.box, 0.15), e.box.mean(axis=0))
                for e in lines
            )
            > 2
        )
    ]


def are_labels(sideways: Sequence[Line], angle: float, beside: Sequence[Line] = ()) -> bool:
    """Whether sideways lines stand in one row, as under a chart or at the head of a table."""
    cells = [_cell(line, angle) for line in sideways]
    if not cells or any(len(line.text.split()) > _MAX_LABEL_WORDS for line in sideways):
        return False
    tallest = max(cells, key=lambda cell: cell.height)
    others = [_cell(line, angle) for line in beside if not _is_sideways(line, angle)]
    rows_beside = _rows([cell for cell in others if _level(cell, tallest) >= 0.5])
    is_short = all(len(line.text) <= _MAX_LABEL_CHARACTERS for line in sideways)
    return is_short and len(rows_beside) < 2 and all(_level(c, tallest) >= 0.5 for c in cells)


def _is_sideways(line: Line, angle: float) -> bool:
    return abs(math.sin(geometry.direction(line.box) - angle)) > math.sin(math.pi / 3)


def _cell(line: Line, angle: float, mirrored: bool = False) -> _Cell:
    left, top, right, bottom = geometry.bounds(line.box, angle).tolist()
    if mirrored:
        left, right = -right, -left
    return _Cell(left, right, top, bottom, line)


def _in_rows(lines: Sequence[Line], angle: float) -> list[list[Line]]:
    mirrored = is_right_to_left("".join(line.text for line in lines))
    cells = [_cell(line, angle, mirrored) for line in lines]
    rows: list[list[Line]] = []
    waiting = [cells]
    while waiting:
        part = waiting.pop()
        if parts := _split_at_gutter(part):
            waiting += reversed(parts)
        else:
            rows += [[cell.line for cell in row] for row in _rows(part)]
    return rows


def _rows(cells: Sequence[_Cell]) -> list[list[_Cell]]:
    rows: list[list[_Cell]] = []
    for cell in sorted(cells, key=lambda cell: cell.middle):
        fits = [(_fit(cell, row), row) for row in rows[-4:]]
        fit, row = max(fits, key=lambda pair: pair[0], default=(0, []))
        if fit >= 0.5:
            row.append(cell)
        else:
            rows.append([cell])
    return [sorted(row, key=lambda cell: cell.left) for row in rows]


def _fit(cell: _Cell, row: Sequence[_Cell]) -> float:
    """Score how level a cell is with its nearest neighbour in the row, so that a row may bend."""

    def overlap(other: _Cell) -> float:
        return min(cell.right, other.right) - max(cell.left, other.left)

    nearest = max(row, key=overlap)
    if overlap(nearest) > 0.5 * min(cell.right - cell.left, nearest.right - nearest.left):
        return 0.0  # one is above the other
    return _level(cell, nearest)


def _level(a: _Cell, b: _Cell) -> float:
    return (min(a.bottom, b.bottom) - max(a.top, b.top)) / max(1.0, min(a.height, b.height))


def _split_at_gutter(cells: Sequence[_Cell]) -> list[list[_Cell]] | None:
    """Split the cells into those above, left of, right of and below the longest column gutter."""
    if len(cells) < 2 * (_MIN_COLUMN_LINES - 1):
        return None
    unit = max(1.0, median(cell.height for cell in cells))
    cells = sorted(cells, key=lambda cell: cell.middle)
    starts = {round(cell.left / unit): cell.left for cell in sorted(cells, reverse=True)}
    best: tuple[list[_Cell], list[_Cell]] = [], []
    for start in sorted(starts.values())[1:]:
        for run in _unbroken_runs(cells, start - _MIN_GUTTER * unit, start):
            if len(run) <= len(best[0]) + len(best[1]):
                continue
            run = _without_header_and_footer(run, unit)
            sides = [c for c in run if c.left < start], [c for c in run if c.left >= start]
            if len(run) > len(best[0]) + len(best[1]) and _are_columns(*sides):
                best = sides
    if not best[0]:
        return None
    inside = {id(cell) for side in best for cell in side}
    top = min(cell.middle for side in best for cell in side)
    others = [cell for cell in cells if id(cell) not in inside]
    return [[c for c in others if c.middle <= top], *best, [c for c in others if c.middle > top]]


def _unbroken_runs(cells: Sequence[_Cell], left: float, right: float) -> Iterator[list[_Cell]]:
    """Find the vertical stretches of the page in which no line crosses this strip."""
    run: list[_Cell] = []
    for cell in cells:
        if cell.left < right and cell.right > left:
            yield run
            run = []
        else:
            run.append(cell)
    yield run


def _without_header_and_footer(run: list[_Cell], unit: float) -> list[_Cell]:
    """A page number or a table may leave the gutter clear, and still belong to neither column."""
    blocks: list[list[_Cell]] = []
    bottom = -np.inf
    for cell in run:
        if cell.top - bottom > _BLOCK_GAP * unit:
            blocks.append([])
        blocks[-1].append(cell)
        bottom = max(bottom, cell.bottom)
    body = [
        number
        for number, block in enumerate(blocks)
        if block[-1].middle - block[0].middle > unit / 2 and _prose_share(block) >= 0.5
    ]
    return [cell for block in blocks[body[0] : body[-1] + 1] for cell in block] if body else run


def _are_columns(left: Sequence[_Cell], right: Sequence[_Cell]) -> bool:
    fewer, more = sorted((left, right), key=len)
    if len(fewer) < _MIN_COLUMN_LINES - 1:
        return False
    shares = _prose_share(left), _prose_share(right)
    if len(fewer) < _MIN_COLUMN_LINES:
        return min(shares) == 1
    if min(shares) >= 0.6:
        return True
    # A list beside running text: a table's cells would share their rows.
    if max(shares) < 0.6:
        return False
    in_rows = sum(any(_level(a, b) >= 0.75 for b in more) for a in fewer)
    return in_rows < 0.6 * len(fewer) and len(fewer) > _MIN_COLUMN_LINES


def _prose_share(cells: Sequence[_Cell]) -> float:
    return sum(cell.is_prose for cell in cells) / len(cells)
