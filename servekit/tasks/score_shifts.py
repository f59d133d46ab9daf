"""How far two versions' scores lie apart, since clients apply thresholds to them."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

# Of `distance`. That is a move from 0.5 to 0.65, or from 0.9 to 0.8, or from 0.99 to 0.94.
TOLERANCE = 0.15


class Shift(NamedTuple):
    label: str
    live: float
    new: float

    @property
    def distance(self) -> float:
        """A share's noise is smaller near 0 and 1, which the arcsine evens out."""
        if not all(0 <= each <= 1 for each in self[1:]):
            return abs(self.live - self.new) / max(1, abs(self.live), abs(self.new))
        return abs(math.asin(self.live**0.5) - math.asin(self.new**0.5))


def shifts(
    live: Mapping[str, float],
    new: Mapping[str, float],
    min_score: float,
    top_ks: Collection[object],
) -> list[Shift]:
    """A label that one side leaves out gets the highest score with which it would be left out.
    `top_ks` are the lengths to which the versions cut their rankings."""

    def score(label: str, own: Mapping[str, float], other: Mapping[str, float]) -> float:
        is_cut_by_rank = len(own) >= len(other) or len(own) in top_ks
        most = min(own.values()) if is_cut_by_rank else math.nextafter(min_score, 0)
        return own[label] if label in own else min(other[label], most)

    return [Shift(e, score(e, live, new), score(e, new, live)) for e in {**live, **new}]
