"""95% intervals for accuracies."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def as_percent(self) -> str:
        return f"{self.value:.1%} (95% interval {self.low:.1%} to {self.high:.1%})"

    def as_points(self) -> str:
        value, low, high = (100 * number for number in self)
        return f"{value:+.1f} points (95% interval {low:+.1f} to {high:+.1f})"


def proportion(hits: int, total: int) -> Estimate:
    """Wilson's interval."""
    from scipy.stats import binomtest

    low, high = binomtest(hits, total).proportion_ci(method="wilson")
    return Estimate(hits / total, float(low), float(high))


def paired_difference(a_right: Sequence[bool], b_right: Sequence[bool]) -> Estimate:
    """A's accuracy less B's, on the same images.

    Agresti and Min's interval adds half an image to each of the four outcomes, so it keeps a
    width when the two never disagree.
    """
    only_a = sum(a and not b for a, b in zip(a_right, b_right, strict=True))
    only_b = sum(b and not a for a, b in zip(a_right, b_right, strict=True))
    padded = len(a_right) + 2
    centre = (only_a - only_b) / padded
    margin = _Z * math.sqrt(only_a + only_b + 1 - padded * centre**2) / padded
    return Estimate((only_a - only_b) / len(a_right), centre - margin, centre + margin)
