"""Finds a table's header, and stacks its lines into headings, each under the one that spans it."""

from collections.abc import Sequence

from .bounds import Bounds
from .cells import Cell, Row
from .columns import Columns
from .phrases import Level, Phrase, middle_of
from .rules import Rule

_MOST_LEVELS = 12
_MOST_UNRULED = 6


def header_length(levels: Sequence[Level], across: Sequence[Rule], area: Bounds) -> int:
    """Count the levels above the first rule across the table, or else above its first figures."""
    stub = min(level[0].left for level in levels)
    stub_ends = min(level[1].left for level in levels if len(level) > 1)

    def has_label(level: Level) -> bool:
        return level[0].left < (stub + stub_ends) / 2

    def is_data(level: Level) -> bool:
        return has_label(level) and 2 * sum(e.is_value for e in level[1:]) >= len(level) - 1 > 0

    data = [number for number, level in enumerate(levels) if is_data(level)]
    for rule in across:
        count = sum(middle_of(level) < rule.place for level in levels)
        if count and rule.cover(area.left, area.right) > 0.6 and rule.cover(stub, stub_ends) > 0.3:
            if count > 1 and any(e.is_amount for level in levels[:count] for e in level):
                break
            has_tiers = count <= _MOST_UNRULED and rule is not across[0] and 0 not in data
            if count <= min(_MOST_LEVELS, len(levels) - 1) and (
                has_tiers or sum(n < count for n in data) < 2
            ):
                return count
            break
    if len(data) < 2 or data[0] > _MOST_UNRULED:
        return 0
    count = data[0]
    while count and len(levels[count - 1]) == 1 and has_label(levels[count - 1]):
        count -= 1  # a section's heading, or the start of a long label
    return (
        count
        if sum(
            len(e) > 1 and has_label(e) and not e[0].may_continue_a_sentence for e in levels[:count]
        )
        < 3
        else 1
    )


def headings(
    levels: Sequence[Level], columns: Columns, across: Sequence[Rule], unit: float
) -> list[Cell]:
    cells: list[Cell] = []
    for level in levels:
        row = columns.cells(
            level, [e for e in level if _has_own_rule(e, level, across, unit)], True
        )
        for cell in row:
            _widen(cell, row, columns, across, unit)
        for cell in row:
            above = next((each for each in reversed(cells) if each.overlaps(cell)), None)
            if above and _continues(above, cell, row, across, columns):
                above.absorb(cell)
            else:
                cell.row = max((e.row + 1 for e in cells if e.overlaps(cell)), default=0)
                cells.append(cell)
    depth = max((each.row + 1 for each in cells), default=0)
    for cell in cells:
        below = (e.row for e in cells if e.overlaps(cell) and e.row > cell.row)
        cell.rows = min(below, default=depth) - cell.row
    return cells


def is_unfinished(cells: Sequence[Cell]) -> bool:
    """Whether a heading over several columns has no headings under it yet."""
    return any(
        cell.last > cell.first and not any(e.overlaps(cell) and e.row > cell.row for e in cells)
        for cell in cells
    )


def _has_own_rule(phrase: Phrase, level: Level, across: Sequence[Rule], unit: float) -> bool:
    """Whether a heading is centred over a rule, under which its own headings follow."""
    pieces = (e.piece_at(phrase.centre) for e in across if 0 < e.place - phrase.middle < 1.5 * unit)
    return any(
        abs((a + b) / 2 - phrase.centre) < unit and sum(a < e.centre < b for e in level) == 1
        for a, b in filter(None, pieces)
    )


def _widen(cell: Cell, row: Row, columns: Columns, across: Sequence[Rule], unit: float) -> None:
    """A heading spans the columns of its ruled box or its underline, or those around it."""
    if columns.widen_to_rules(cell, row) and len(columns.rules) == len(columns.boundaries):
        return
    line, (low, high) = cell.lines[0], columns.room(cell, row)
    rule = next(
        (e for e in across if 0 < e.place - line.middle < 3 * unit and e.piece_at(line.centre)),
        None,
    )
    if (
        rule
        and (piece := rule.piece_at(line.centre))
        and sum(piece[0] < e.lines[0].centre < piece[1] for e in row) == 1
    ):
        under = [n for n, (a, b) in enumerate(columns.extents) if piece[0] < (a + b) / 2 < piece[1]]
        is_centred = abs(sum(piece) / 2 - line.centre) < 0.15 * (piece[1] - piece[0])
        if 1 < len(under) < len(columns) and (is_centred or rule.place - line.middle < 1.1 * unit):
            cell.first, cell.last = (
                max(low, min(cell.first, under[0])),
                min(high, max(cell.last, under[-1])),
            )
            return
    if cell.last > cell.first > 0:
        spans = [
            (a, b) for a in range(max(1, low), cell.first + 1) for b in range(cell.last, high + 1)
        ]
        others = [each.lines[0].centre for each in row if each is not cell]

        def misfit(span: tuple[int, int]) -> tuple[bool, int, int]:
            left, right = columns.extents[span[0]][0], columns.extents[span[1]][1]
            is_taken = any(
                abs(x - each) < 0.7 * abs(x - line.centre) for x in (left, right) for each in others
            )
            return (
                is_taken,
                int(abs((left + right) / 2 - line.centre) / unit / 1.5),
                span[0] - span[1],
            )

        cell.first, cell.last = min(spans, key=misfit, default=(cell.first, cell.last))


def _continues(above: Cell, cell: Cell, row: Row, across: Sequence[Rule], columns: Columns) -> bool:
    upper, lower = above.lines[-1], cell.lines[0]
    left, right = columns.edges[cell.first], columns.edges[cell.last + 1]
    between = (e for e in across if upper.middle < e.place < lower.middle)
    if any(
        each.cover(left, right) > 0.7 or each.cover(lower.left, lower.right) > 0.9
        for each in between
    ):
        return False
    if sum(each.overlaps(above) for each in row) > 1:
        return False
    is_centred = abs(upper.centre - lower.centre) < lower.bottom - lower.top
    return above.columns == cell.columns or is_centred or not cell.first
