"""Finds where a table's columns meet, whatever their alignment."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from .phrases import Bounds, Phrase

_STEPS_A_UNIT = 8
_MOST_STEPS = 4000


def find_boundaries(
    levels: Sequence[Sequence[Phrase]], area: Bounds, rules: Sequence[float], unit: float
) -> list[float]:
    """Return the fewest boundaries that part all neighbouring phrases. A boundary may cross the
    phrases of a few rows, such as a heading over two columns."""
    steps = min(_MOST_STEPS, round((area.right - area.left) / unit * _STEPS_A_UNIT) + 2)
    xs = np.linspace(area.left, area.right, steps)
    phrases = [each for level in levels for each in level]
    crossings = np.sum([(each.left < xs) & (xs < each.right) for each in phrases], axis=0)
    gaps = [(a.right, b.left) for level in levels for a, b in pairwise(level)]
    boundaries = list(rules)
    while gaps := [(a, b) for a, b in gaps if not any(a <= x <= b for x in boundaries)]:
        votes = np.sum([(a < xs) & (xs < b) for a, b in gaps], axis=0) - 1.5 * crossings
        if votes.max() <= 0:
            break
        best = np.flatnonzero(votes == votes.max())
        widest = max(np.split(best, np.flatnonzero(np.diff(best) > 1) + 1), key=len)
        boundaries.append(float(xs[widest].mean()))
    edges = [area.left, *sorted(boundaries), area.right]
    hidden = (_between_alternating(phrases, *pair) for pair in pairwise(edges) if not rules)
    return sorted([*boundaries, *(each for each in hidden if each is not None)])


def _between_alternating(phrases: Sequence[Phrase], left: float, right: float) -> float | None:
    """Find the boundary of two columns that never share a row, as debits and credits don't."""
    inside = sorted((e for e in phrases if left <= e.left and e.right <= right), key=_left)
    for count in range(2, len(inside) - 1):
        before, after = Bounds.around(inside[:count]), Bounds.around(inside[count:])
        if before.right < after.left and before.top < after.bottom and after.top < before.bottom:
            return (before.right + after.left) / 2
    return None


def _left(phrase: Phrase) -> float:
    return phrase.left
