"""Finds the parts of a page that may be tables: grids of rules, and runs of aligned lines."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from .phrases import MAX_ROW_PITCH, Bounds, Phrase, middle_of
from .rules import Rules

_PITCH_SLACK = 1.15

Level = Sequence[Phrase]


class Area(NamedTuple):
    phrases: list[Phrase]
    frame: Bounds | None = None  # of its rules, if they form a grid


def ruled_areas(phrases: Sequence[Phrase], rules: Rules) -> Iterator[Area]:
    """Smallest first, so that a frame around the page does not swallow a table."""
    taken: set[Phrase] = set()
    for grid in sorted(rules.grids, key=lambda e: (e.right - e.left) * (e.bottom - e.top)):
        if grid.bottom - grid.top < 2 * rules.unit or not rules.dividing_columns(grid):
            continue
        inside = [
            each
            for each in phrases
            if grid.left < (each.left + each.right) / 2 < grid.right
            and grid.top < each.middle < grid.bottom
        ]
        if inside and taken.isdisjoint(inside) and rules.dividing_rows(grid):
            taken.update(inside)
            yield Area(inside, grid)


def unruled_areas(levels: Sequence[Level], unit: float) -> Iterator[Area]:
    runs: list[list[Level]] = [[]]
    for level in levels:
        run = runs[-1]
        if (
            run
            and middle_of(level) - middle_of(run[-1]) < MAX_ROW_PITCH * unit
            and _fits(level, run)
        ):
            run.append(level)
        else:
            runs.append([level])
    for run in runs:
        if trimmed := _without_captions(run):
            yield Area([phrase for level in trimmed for phrase in level])


def _gaps(level: Level) -> list[tuple[float, float]]:
    return [(before.right, after.left) for before, after in pairwise(level)]


def _fits(level: Level, run: Sequence[Level]) -> bool:
    """Whether a level leaves clear about half of the gaps in most of the latest rows."""

    def share_clear(row: Level) -> float:
        covered = (any(p.left < a and b < p.right for p in level) for a, b in _gaps(row))
        return 1 - sum(covered) / (len(row) - 1)

    rows = [each for each in run if len(each) > 1][-5:]
    least = 0.5 if len(level) > 1 else 1
    return 2 * sum(share_clear(row) >= least for row in rows) >= len(rows)


def _without_captions(run: Sequence[Level]) -> Sequence[Level]:
    """Drop the lone phrases at both ends, unless they are spaced as the rows are."""
    full = [number for number, level in enumerate(run) if len(level) > 1]
    if len(full) < 2:
        return []
    first, last = full[0], full[-1]
    pitches = [middle_of(b) - middle_of(a) for a, b in pairwise(run)]
    usual = sorted(pitches[first:last])[3 * (last - first) // 4]
    while last + 1 < len(run) and pitches[last] < _PITCH_SLACK * usual:
        last += 1
    # A title starts at the table's left or spans columns. A heading's first line does neither.
    while first and pitches[first - 1] < _PITCH_SLACK * usual:
        above = run[first - 1]
        if above[0].left < run[full[0]][0].right or not _fits(above, run[full[0] : last + 1]):
            break
        first -= 1
    return run[first : last + 1]
