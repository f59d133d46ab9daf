"""Tells a table from other text that lines up: a chart's labels, a list, or columns of prose."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from .cells import Cell

_MIN_FILL, _MIN_RULED_FILL = 0.4, 0.25
_MIN_ALIGNED = 0.75


def is_table(cells: Sequence[Cell], header_rows: int, is_framed: bool, unit: float) -> bool:
    height = max(each.row + each.rows for each in cells)
    columns = [[e for e in cells if e.first == n] for n in sorted({e.first for e in cells})]
    counts = [sum(each.row == row for each in cells) for row in range(height)]
    full_rows = sum(count > 1 for count in counts)
    if full_rows < (2 if is_framed or len(columns) > 2 else 3):
        return False
    body = [[each for each in column if each.row >= header_rows] for column in columns]
    fill = sum(count for count in counts if count > 1) / (len(columns) * full_rows)
    aligned = [
        _is_aligned(cell, column, unit)
        for column in columns
        for cell in column
        if cell.row >= header_rows and cell.first == cell.last
    ]
    is_regular = sum(aligned) >= _MIN_ALIGNED * len(aligned)
    if not is_regular or any(_is_axis(each, fill) for each in (columns[0], columns[-1])):
        return False
    if is_framed:
        return fill >= _MIN_RULED_FILL
    columns = [a for a, b in pairwise([*columns, []]) if not _are_markers_of(a, b)]
    is_prose = all(2 * sum(e.phrase.is_wordy for e in each) >= len(each) for each in columns)
    # The spaces of two justified lines may line up.
    is_prose |= full_rows < 4 and 2 * sum(e.phrase.may_continue_a_sentence for e in cells) >= len(
        cells
    )
    return fill >= _MIN_FILL and len(columns) > 1 and not is_prose and any(body)


def _are_markers_of(column: Sequence[Cell], following: Sequence[Cell]) -> bool:
    """A price such as 3.50 looks like a section's number, but no words come after it."""
    has_words = 2 * sum(each.phrase.is_figure for each in following) < len(following)
    return has_words and all(each.phrase.is_list_marker for each in column)


def _is_aligned(cell: Cell, column: Sequence[Cell], unit: float) -> bool:
    """Whether a cell starts, ends or is centred where another one of its column is."""
    own = cell.lines[0]
    return any(
        min(abs(own.left - e.left), abs(own.right - e.right), abs(own.centre - e.centre)) < unit / 2
        for other in column
        if other is not cell
        for e in other.lines[:1]
    )


def _is_axis(column: Sequence[Cell], fill: float) -> bool:
    """Whether a column's numbers fall in equal steps, with no full row beside each."""
    values = []
    for line in (line for cell in column for line in cell.lines):
        with suppress(ValueError):
            values.append(float(line.words[0].text.strip("%$-").replace(",", "")))
    steps = [round(a - b, 6) for a, b in pairwise(values)]
    is_sparse = fill < 0.75 or len(values) > len(column) + 1
    return is_sparse and any(
        a == b == c > 0 for a, b, c in zip(steps, steps[1:], steps[2:], strict=False)
    )
