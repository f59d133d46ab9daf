"""Finds where a table's columns meet, whatever their alignment, and puts phrases in them."""

from bisect import bisect
from collections.abc import Container, Iterator, Sequence
from itertools import groupby, pairwise
from statistics import median

import numpy as np

from servekit.runtime import NDArray

from .bounds import Bounds
from .cells import Cell, Row
from .phrases import Level, Phrase, middle_of
from .rules import Rule

_STEPS_A_UNIT = 12
_MOST_STEPS = 4000
_INK_PENALTY, _SPACE_PENALTY = 1.5, 1.0  # against a vote of 1 from each gap between two phrases
_HEADING_WEIGHT = 0.3  # of a penalty, since a heading may span columns

_ALIGNED = 0.2  # in units


class Columns:
    def __init__(
        self, levels: Sequence[Level], header: int, area: Bounds, down: Sequence[Rule], unit: float
    ) -> None:
        """`header` is the number of levels that seem to be headings."""
        self._unit, body = unit, [each for level in levels[header:] for each in level]
        self.rules = _dividing(down, levels, area, unit)
        self.boundaries = _boundaries(levels, header, area, list(self.rules), unit)
        self.edges = [area.left, *self.boundaries, area.right]
        self.extents = []  # of each column's ink
        for left, right in pairwise(self.edges):
            inside = [e for e in body if left <= e.left and e.right <= right]
            ink = (
                Bounds.around(inside)[::2]
                if inside
                else ((3 * left + right) / 4, (left + 3 * right) / 4)
            )
            self.extents.append(ink)

    def __len__(self) -> int:
        return len(self.extents)

    def room(self, cell: Cell, row: Row) -> tuple[int, int]:
        """The first and the last column that a cell's neighbours leave to it."""
        low = max((each.last + 1 for each in row if each.last < cell.first), default=0)
        return low, min((e.first for e in row if e.first > cell.last), default=len(self)) - 1

    def widen_to_rules(self, cell: Cell, row: Row) -> bool:
        """Let a cell fill its ruled box, if it has that box to itself. Returns whether it has."""
        rules, y = map(self.rules.get, self.boundaries), cell.lines[0].middle
        walls = [-1, *(n for n, e in enumerate(rules) if not e or e.piece_at(y)), len(self) - 1]
        first = max(each for each in walls if each < cell.first) + 1
        last, (low, high) = min(each for each in walls if each >= cell.last), self.room(cell, row)
        if is_alone := low <= first and last <= high:
            cell.first, cell.last = first, last
        return is_alone

    def under(self, rule: Rule) -> list[int]:
        """The columns that a rule crosses. An underline crosses none."""
        crossed = [n for n, each in enumerate(self.extents) if rule.cover(*each) > 0.8]
        whole = [n for n in crossed if rule.cover(*self.edges[n : n + 2]) > 0.9]
        return (
            crossed
            if len(crossed) > max(1, len(self) / 2)
            else whole
            if self.rules
            else crossed * (len(crossed) > 1)
        )

    def cells(self, level: Level, whole: Container[Phrase] = (), is_header: bool = False) -> Row:
        """The phrases in `whole` are known to be one cell each."""
        row: Row = []
        for part in (
            each
            for phrase in level
            for each in ([phrase] if phrase in whole else self._parts(phrase, is_header))
        ):
            cell = Cell([part], *self._span(part))
            if row and row[-1].first >= cell.first and part.is_figure:
                cell.first = cell.last = max(cell.first, bisect(self.boundaries, part.centre))
            if row and row[-1].overlaps(cell):
                # A long label may reach into the next column, which has its own text.
                if row[-1].first < cell.first:
                    row[-1].last = cell.first - 1
                else:
                    row[-1].lines, row[-1].last = [row[-1].phrase.followed_by(part)], cell.last
                    continue
            row.append(cell)
        return row

    def _span(self, phrase: Phrase) -> tuple[int, int]:
        own, reach = bisect(self.boundaries, phrase.centre), self._unit / 4
        inked = [
            n
            for n, (a, b) in enumerate(self.extents)
            if a < phrase.right - reach and phrase.left + reach < b
        ]
        ruled = [
            n
            for n, x in enumerate(self.boundaries)
            if x in self.rules and phrase.left + reach < x < phrase.right - reach
        ]
        if not inked and not self.rules:  # such as a short heading between its two columns
            ruled = [
                n
                for n, x in enumerate(self.boundaries)
                if abs(x - phrase.centre) < (phrase.right - phrase.left) / 4
            ]
        if len(inked) == 1 and not ruled:
            return inked[0], inked[0]
        columns = [own, *inked, *ruled, *(n + 1 for n in ruled)]
        return min(columns), max(columns)

    def _parts(self, phrase: Phrase, is_header: bool) -> Iterator[Phrase]:
        """Split a phrase at the boundaries, unless it runs across them as a shared heading does."""
        groups = groupby(phrase.words, lambda e: bisect(self.boundaries, (e.left + e.right) / 2))
        parts = [(n, Phrase(list(words), phrase.top, phrase.bottom)) for n, words in groups]
        if len(parts) == 1 or self.boundaries[min(parts[0][0], parts[1][0])] in self.rules:
            is_aligned = False  # a rule would have parted the phrase already
        else:
            is_aligned = self._are_aligned(parts)
        current = parts[0][1]
        for _, part in parts[1:]:
            figures = current.words[-1].is_figure + part.words[0].is_figure
            signs = is_aligned + part.words[0].is_loose + figures + is_header
            if signs > 1 and (is_aligned or part.words[0].is_loose or figures == 2):
                yield current
                current = part
            else:
                current = current.followed_by(part)
        yield current

    def _are_aligned(self, parts: Sequence[tuple[int, Phrase]]) -> bool:
        """Whether the parts are all flush left, flush right or centred in their columns."""
        offsets = [np.subtract((e.left, e.right), self.extents[n]) for n, e in parts if n]
        misses = np.abs([(left, right, (left + right) / 2) for left, right in offsets])
        return bool(misses.max(axis=0).min() < _ALIGNED * self._unit)


def _dividing(
    down: Sequence[Rule], levels: Sequence[Level], area: Bounds, unit: float
) -> dict[float, Rule]:
    """The rules that stand beside some line, by their place. A sliver is no column."""
    centres, found, last = [e.centre for level in levels for e in level], {}, area.left
    for rule in down:
        has_text = any(last < each < rule.place for each in centres)
        is_last = area.right - rule.place < 1.5 * unit and max(centres) < rule.place
        is_beside = any(rule.piece_at(middle_of(level)) for level in levels)
        if is_beside and not is_last and (has_text or rule.place - last > 1.5 * unit):
            found[last := rule.place] = rule
    return found


def _boundaries(
    levels: Sequence[Level], header: int, area: Bounds, ruled: Sequence[float], unit: float
) -> list[float]:
    """The fewest boundaries that part all neighbouring phrases, and cross the least text."""
    steps = min(_MOST_STEPS, round((area.right - area.left) / unit * _STEPS_A_UNIT) + 2)
    xs, penalty = np.linspace(area.left, area.right, steps), np.zeros(steps)

    def within(left: float, right: float) -> slice:
        return slice(*np.searchsorted(xs, [left, right]))

    for number, level in enumerate(levels):
        weight = _HEADING_WEIGHT if number < header or len(level) == 1 else 1
        for phrase in level:
            for word in phrase.words:
                penalty[within(word.left, word.right)] += weight * _INK_PENALTY
            for a, b in pairwise(phrase.words):
                is_loose = (a.is_figure and b.is_figure) or b.is_loose
                penalty[within(a.right, b.left)] += (
                    weight * _SPACE_PENALTY * (0.1 if is_loose else 1)
                )
    gaps = [
        (a.right, b.left)
        for level in levels
        for a, b in pairwise(level)
        if not (ruled and a.is_list_marker and b.is_wordy)
    ]
    # Where rules part the columns, a further boundary needs many rows to show it.
    is_grid = 2 * len(ruled) >= median(len(each) for each in levels if each[1:]) - 1
    least = max(2.5, len(levels[header:]) / 3) if is_grid else 0
    boundaries = list(ruled)

    def part(gaps: Sequence[tuple[float, float]], against: NDArray) -> None:
        while gaps := [(a, b) for a, b in gaps if not any(a - 1 <= x <= b + 1 for x in boundaries)]:
            votes = -against
            for gap in gaps:
                votes[within(*gap)] += 1
            if votes.max() < least + 1e-6:  # so the best place lies in a gap, which ends the loop
                break
            best = np.flatnonzero(votes > votes.max() - 1e-9)
            widest = max(np.split(best, np.flatnonzero(np.diff(best) > 1) + 1), key=len)
            boundaries.append(float(xs[widest[len(widest) // 2]]))

    part(gaps, penalty)
    # A quantity, a price and an amount never share a cell, whatever runs across them elsewhere.
    pairs = (pair for level in levels[header:] for pair in pairwise(level))
    figures = [
        (a.right, b.left) for a, b in pairs if a.words[-1].is_figure and b.words[0].is_figure
    ]
    part(figures, penalty / (1 + 2 * penalty.max()))
    phrases = [each for level in levels[header:] for each in level]
    edges = [area.left, *sorted(boundaries), area.right]
    hidden = (_between_alternating(phrases, *pair) for pair in pairwise(edges[1:]) if not ruled)
    return sorted([*boundaries, *(each for each in hidden if each is not None)])


def _between_alternating(phrases: Sequence[Phrase], left: float, right: float) -> float | None:
    """Find the boundary of two columns that never share a row, as debits and credits don't."""
    inside = sorted(
        (e for e in phrases if left <= e.left and e.right <= right), key=lambda e: e.left
    )
    for count in range(2, len(inside) - 1):
        before, after = Bounds.around(inside[:count]), Bounds.around(inside[count:])
        if before.right < after.left and before.top < after.bottom and after.top < before.bottom:
            return (before.right + after.left) / 2
    return None
