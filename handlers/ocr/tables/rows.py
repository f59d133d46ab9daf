"""Puts a table's phrases in their cells, and joins the lines of wrapped cells into one row."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import groupby, pairwise

from .phrases import Bounds, Phrase, middle_of

Cells = list[Phrase | None]

_PADDED = 1.2  # rows are at least this much further apart than the lines of a cell

# In units.
_MIN_LINE_PITCH, _MAX_LINE_PITCH = 0.58, 1.35
_MIN_CELL_GAP = 0.3


def in_cells(levels: Sequence[Sequence[Phrase]], boundaries: Sequence[float]) -> list[Cells]:
    table = []
    for level in levels:
        cells: Cells = [None] * (len(boundaries) + 1)
        for column, part in (each for phrase in level for each in _parts(phrase, boundaries)):
            before = cells[column]
            cells[column] = before.followed_by(part) if before else part
        table.append(cells)
    return table


def _parts(phrase: Phrase, boundaries: Sequence[float]) -> Iterator[tuple[int, Phrase]]:
    """Split a phrase at the boundaries, unless it runs across them as a shared heading does."""
    groups = groupby(phrase.words, lambda word: bisect(boundaries, (word.left + word.right) / 2))
    parts = [(column, Phrase(list(words), phrase.top, phrase.bottom)) for column, words in groups]
    column, current = parts[0]
    for next_column, part in parts[1:]:
        gap = max(part.left - current.right, current.left - part.right)
        if gap < _MIN_CELL_GAP * (phrase.bottom - phrase.top):
            current = current.followed_by(part)
        else:
            yield column, current
            column, current = next_column, part
    yield column, current


def join_wrapped(
    lines: Sequence[Cells], rules: Sequence[float], frame: Bounds | None, unit: float
) -> list[Cells]:
    bands: list[list[Cells]] = [[] for _ in range(len(rules) + 1)]
    for line in lines:
        bands[bisect(rules, middle_of(line))].append(line)
    # Rules under the heading and above the total alone leave most of the lines in one band.
    is_banded = len(rules) >= 2 and max(map(len, bands)) <= max(3, len(lines) / 2)
    widths = [_width(column) for column in zip(*lines, strict=True)]
    pitches = [middle_of(b) - middle_of(a) for band in bands for a, b in pairwise(band)]
    tight = _tight_pitch(pitches, unit)

    rows: list[Cells] = []
    for number, band in enumerate(bands):
        is_one_row = is_banded or (number == 0 and len(band) <= 3 and len(lines) > 2 * len(band))
        if is_one_row and not _stacks_figures(band):
            rows += [_joined(band)] if band or (frame and is_banded) else []
            continue
        groups: list[list[Cells]] = []
        for line in band:
            if groups and _continues(groups[-1], line, widths, tight, unit):
                groups[-1].append(line)
            else:
                groups.append([line])
        rows += map(_joined, groups)
    return [row or [None] * len(widths) for row in rows]


def _width(column: Sequence[Phrase | None]) -> float:
    return max((cell.right - cell.left for cell in column if cell), default=0)


def _tight_pitch(pitches: Sequence[float], unit: float) -> float | None:
    """Return the pitch below which lines share a row, or None if the rows have no padding."""
    steps = [
        (b / a, (a + b) / 2)
        for a, b in pairwise(sorted(pitches))
        if _MIN_LINE_PITCH * unit < a < _MAX_LINE_PITCH * unit
        or b > _MIN_LINE_PITCH * unit >= a > 0
    ]
    wide = [middle for ratio, middle in steps if ratio > _PADDED]
    return max(wide) if wide and sum(each > max(wide) for each in pitches) > 1 else None


def _continues(
    row: Sequence[Cells], line: Cells, widths: Sequence[float], tight: float | None, unit: float
) -> bool:
    pitch = middle_of(line) - middle_of(row[-1])
    if pitch > (tight or _MAX_LINE_PITCH * unit) or _stacks_figures([*row, line]):
        return False
    if pitch < _MIN_LINE_PITCH * unit:  # cells that are centred on a wrapped one
        return True
    lasts = [next(filter(None, reversed(column)), None) for column in zip(*row, strict=True)]
    pairs = [(a, b, width) for a, b, width in zip(lasts, line, widths, strict=True) if b]
    if any(a and a.has_room_for(b.words[0], width - unit / 2, unit) for a, b, width in pairs):
        return False
    is_partial = len(pairs) < len(line)
    if tight:
        return is_partial or not all(lasts) or any(b.may_continue_a_sentence for _, b, _ in pairs)
    is_midway = all(b.may_continue_a_sentence for a, b, _ in pairs if a)
    if not all(a for a, _, _ in pairs):  # a row whose figures stand on its last line
        return is_midway and line[0] is not None and lasts[0] is not None
    return is_partial and (is_midway or (not line[0] and not any(b.is_figure for _, b, _ in pairs)))


def _stacks_figures(lines: Sequence[Cells]) -> bool:
    """Whether a column has two numbers, which would not share a cell."""
    columns = zip(*lines, strict=True)
    return any(sum(bool(cell and cell.is_figure) for cell in each) > 1 for each in columns)


def _joined(lines: Sequence[Cells]) -> Cells:
    columns = (list(filter(None, column)) for column in zip(*lines, strict=True))
    return [reduce(Phrase.followed_by, column) if column else None for column in columns]
