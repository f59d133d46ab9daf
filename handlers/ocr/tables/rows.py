"""Joins the lines of a table's body into rows, and finds the cells that span several of them."""

from bisect import bisect
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from .cells import Cell, Row
from .columns import Columns
from .phrases import Phrase
from .rules import Rule

_PADDED = 1.2  # rows are at least this much further apart than the lines of a cell

# In units.
_MIN_LINE_PITCH, _MAX_LINE_PITCH = 0.58, 1.35
_INDENT = 0.25


def body_rows(
    lines: Sequence[Row], columns: Columns, across: Sequence[Rule], is_framed: bool, unit: float
) -> list[Row]:
    """`across` are the rules within the body. In a frame, an empty band is an empty row."""
    rules = [(each.place, under) for each in across if (under := columns.under(each))]
    bands: list[list[Row]] = [[] for _ in range(len(rules) + 1)]
    for line in lines:
        bands[bisect([y for y, _ in rules], _middle(line))].append(line)
    wrapping = _Wrapping(lines, bands, len(columns), unit)
    # Rules under the heading and above the total alone leave most of the lines in one band.
    is_banded = bool(rules) and max(map(len, bands)) <= max(3, 0.6 * len(lines))

    rows: list[Row] = []
    ruled: dict[int, Sequence[int]] = {}  # for a row with a rule above it, that rule's columns
    for number, band in enumerate(bands):
        if not band:
            is_tall = (
                0 < number < len(rules) and rules[number][0] - rules[number - 1][0] > 0.8 * unit
            )
            own: list[Row] = [[]] * (is_framed and is_tall)
        elif is_banded and not _has_several_rows(band, unit):
            own = [_joined(band)]
        else:
            own = list(map(_joined, wrapping.groups(band)))
        if number and rows and own and own[0]:
            own[0] = _less_what_runs_on(rows[-1], own[0], rules[number - 1][1], unit)
            own = own if own[0] else own[1:]
        if number and (own or not band):
            ruled[len(rows)] = [*ruled.get(len(rows), ()), *rules[number - 1][1]]
        rows += own
    for number, row in enumerate(rows):
        for cell in row:
            cell.row = number
            columns.widen_to_rules(cell, row)
    for column in range(len(columns)) if rules else ():
        cuts = [0, *(row for row, under in ruled.items() if column in under), len(rows)]
        for first, end in pairwise(cuts):
            _span_rows(rows[first:end], first, column, any(first < e < end for e in ruled), unit)
    return rows


def _less_what_runs_on(above: Row, row: Row, ruled: Sequence[int], unit: float) -> Row:
    """In a column that a rule does not cross, a sentence may go on from the row above."""
    rest = []
    for cell in row:
        upper = next((e for e in above if e.columns == cell.columns and e.first not in ruled), None)
        line = cell.lines[0]
        is_close = upper and line.middle - upper.lines[-1].middle < _MAX_LINE_PITCH * unit
        if upper and is_close and line.may_continue_a_sentence and " " in upper.phrase.text:
            upper.absorb(cell)
        else:
            rest.append(cell)
    return rest


def _middle(line: Row) -> float:
    return median(each.lines[0].middle for each in line)


def _has_several_rows(band: Sequence[Row], unit: float) -> bool:
    """Whether the lines between two rules show that not every row has its rule."""
    valued = [line for line in band if any(e.first and e.lines[0].is_figure for e in line)]
    labelled = [
        line
        for line in valued
        if len(line) > 1
        and not line[0].lines[0].may_continue_a_sentence
        and not (line[0].first and line[0].lines[0].is_figure)
    ]
    is_spaced = any(
        _middle(b) - _middle(a) > 1.5 * unit
        and len(b) > 1
        and not b[0].first
        and any(not e[0].first for e in band[: n + 1])
        and not b[0].lines[0].may_continue_a_sentence
        for n, (a, b) in enumerate(pairwise(band))
    )
    return len(labelled) > 1 or sum(len(each) > 1 for each in valued) > 2 or is_spaced


def _joined(lines: Sequence[Row]) -> Row:
    row: Row = []
    for cell in (each for line in lines for each in line):
        own, *others = [*(each for each in row if each.overlaps(cell)), cell]
        for other in others:
            own.absorb(other)
        row = [*(each for each in row if each is not own and each not in others), own]
    return sorted(row, key=lambda each: each.first)


def _span_rows(rows: Sequence[Row], first: int, column: int, is_crossed: bool, unit: float) -> None:
    """Give a column's one cell all the rows between two of its rules, if other columns have more
    rules there, or if the cell stands in the middle."""
    cells = [each for row in rows for each in row if each.first == column]
    others = [line for row in rows for each in row if each not in cells for line in each.lines]
    if (
        len(rows) < 2
        or not (cells and others)
        or any(e.last > column for e in cells if not is_crossed)
    ):
        return
    lines = [line for each in cells for line in each.lines]
    middle = (lines[0].middle + lines[-1].middle) / 2
    top, bottom = min(e.middle for e in others), max(e.middle for e in others)
    is_centred = abs(middle - (top + bottom) / 2) < unit / 2 and lines[0].middle - top > unit / 4
    is_block = all(b.middle - a.middle < _MAX_LINE_PITCH * unit for a, b in pairwise(lines))
    is_covered = any(e.overlaps(cells[0]) for row in rows for e in row if e not in cells)
    is_label = not column or (is_crossed and not (cells[1:] and lines[0].is_figure))
    is_at_top = is_crossed and cells == [each for each in rows[0] if each.first == column]
    if is_block and not is_covered and ((is_centred and is_label) or is_at_top):
        for row in rows:
            row[:] = [each for each in row if each not in cells]
        rows[0].append(Cell(lines, column, max(e.last for e in cells), first, len(rows)))
        rows[0].sort(key=lambda each: each.first)


class _Wrapping:
    """Tells from their text and spacing which lines are one row's wrapped cells."""

    def __init__(
        self, lines: Sequence[Row], bands: Sequence[Sequence[Row]], count: int, unit: float
    ) -> None:
        self._unit, self._count = unit, count
        own = [
            [e.lines[0] for line in lines for e in line if e.first == e.last == n]
            for n in range(count)
        ]
        self._widths = [max((e.right - e.left for e in each), default=0) for each in own]
        pitches = [_middle(b) - _middle(a) for band in bands for a, b in pairwise(band)]
        self._tight = _tight_pitch(pitches, unit)

    def groups(self, band: Sequence[Row]) -> list[list[Row]]:
        groups: list[list[Row]] = []
        for line, following in zip(band, [*band[1:], None], strict=True):
            if groups and self._continues(groups[-1], line, following):
                groups[-1].append(line)
            else:
                groups.append([line])
        return groups

    def _continues(self, row: Sequence[Row], line: Row, following: Row | None) -> bool:
        unit, pitch = self._unit, _middle(line) - _middle(row[-1])
        lasts = {each.first: each.lines[0] for earlier in row for each in earlier}
        pairs = [(each.first, lasts.get(each.first), each.lines[0]) for each in line]
        figures = {each.first for earlier in row for each in earlier if each.lines[0].is_figure}
        is_stacked = any(n in figures and b.is_figure and not _is_open(a) for n, a, b in pairs)
        is_stacked |= len(line) > 1 and any(
            e.last > e.first and sum(map(e.overlaps, line)) > 1 for e in row[-1]
        )
        runs_on = line[0].first and all(b.may_continue_a_sentence for _, _, b in pairs)
        if is_stacked or pitch > max(
            self._tight or _MAX_LINE_PITCH * unit, 1.1 * unit * bool(runs_on)
        ):
            return False
        if pitch < _MIN_LINE_PITCH * unit:  # cells that are centred on a wrapped one
            return True
        if any(
            a and (a.text.endswith(":") or a.is_bold != b.is_bold) and not n for n, a, b in pairs
        ):
            return False
        is_midway = all(b.may_continue_a_sentence or _is_open(a) for _, a, b in pairs if a)
        if any(a and self._has_room(n, a, b, is_midway) for n, a, b in pairs):
            return False
        is_partial = len(line) < self._count
        if self._tight and (is_partial or len(lasts) < self._count):
            return True
        if not all(a for _, a, _ in pairs):  # a row whose figures stand on its last line
            has_label = not line[0].first and 0 in lasts
            return has_label and (
                is_midway or (len(lasts) == 1 and self._hangs(lasts[0], line, following))
            )
        if self._tight and any(b.may_continue_a_sentence for _, _, b in pairs):
            return True
        if not line[0].first:
            return is_partial and (
                is_midway or (len(line) == 1 and self._hangs(lasts[0], line, following))
            )
        is_new_row = len(line) == self._count - 1 > 1 and not any(
            b.may_continue_a_sentence for _, _, b in pairs
        )
        return is_midway or not (is_new_row or any(b.is_figure for _, _, b in pairs))

    def _has_room(self, column: int, above: Phrase, below: Phrase, is_midway: bool) -> bool:
        """A writer may break a sentence early, but hardly halfway along the line."""
        width = self._widths[column] - self._unit / 2
        return above.has_room_for(below.words[0], width * (0.6 if is_midway else 1), self._unit)

    def _hangs(self, above: Phrase, line: Row, following: Row | None) -> bool:
        """Whether a label's line is indented from the lines both before and after it."""
        others = [above, *([following[0].lines[0]] if following and not following[0].first else [])]
        return all(line[0].lines[0].left - each.left > _INDENT * self._unit for each in others)


def _is_open(phrase: Phrase | None) -> bool:
    """Whether a line ends where no cell does."""
    return bool(phrase and len(phrase.text) > 2 and phrase.text[-1] in ",/&-\u2013")


def _tight_pitch(pitches: Sequence[float], unit: float) -> float | None:
    """Return the pitch below which lines share a row, or None if the rows have no padding."""
    steps = [
        (b / a, (a + b) / 2)
        for a, b in pairwise(sorted(pitches))
        if _MIN_LINE_PITCH * unit < a < _MAX_LINE_PITCH * unit
        or b > _MIN_LINE_PITCH * unit >= a > 0
    ]
    wide = [middle for ratio, middle in steps if ratio > _PADDED]
    # A few wide steps part sections, and not rows.
    return (
        max(wide)
        if wide and sum(e > max(wide) for e in pitches) > max(1, len(pitches) / 4)
        else None
    )
