"""A value with its 95% confidence interval, and such intervals for accuracies."""

import math
from collections.abc import Sequence
from statistics import NormalDist

from pydantic import BaseModel

_Z = NormalDist().inv_cdf(0.975)


class Interval(BaseModel, frozen=True):
    """A value and its bounds. Each is None where there are too few samples to estimate it."""

    value: float | None = None
    low: float | None = None
    high: float | None = None

    def describe(self, number_format: str, scale: float = 1, unit: str = "") -> str:
        """Text such as "79.0% (95% interval 74.7% to 82.7%)", for the format ".1%"."""
        if self.value is None:
            return "not known"
        value = f"{scale * self.value:{number_format}}{unit}"
        if self.low is None or self.high is None:
            return value
        low, high = (f"{scale * bound:{number_format}}" for bound in (self.low, self.high))
        return f"{value} (95% interval {low} to {high})"


def proportion(hits: int, total: int) -> Interval:
    """The share of hits, with Wilson's interval."""
    from scipy.stats import binomtest

    low, high = binomtest(hits, total).proportion_ci(method="wilson")
    return Interval(value=hits / total, low=low, high=high)


def mean_share(shares: Sequence[float]) -> Interval:
    """The mean of values from 0 to 1. The interval is Wilson's if each is 0 or 1, and otherwise
    comes from resampling them."""
    if not shares:
        return Interval()
    if set(shares) <= {0, 1}:
        return proportion(round(sum(shares)), len(shares))
    if len(shares) < 2:
        return Interval(value=shares[0])
    import numpy as np

    means = np.random.default_rng(0).choice(shares, (2000, len(shares))).mean(axis=1)
    low, high = np.quantile(means, [0.025, 0.975])
    return Interval(value=float(np.mean(shares)), low=low, high=high)


def paired_difference(a_right: Sequence[bool], b_right: Sequence[bool]) -> Interval:
    """A's accuracy minus B's, on the same images.

    Agresti and Min's interval adds half an image to each of the four outcomes, so it keeps a
    width when the two never disagree.
    """
    only_a = sum(a and not b for a, b in zip(a_right, b_right, strict=True))
    only_b = sum(b and not a for a, b in zip(a_right, b_right, strict=True))
    padded = len(a_right) + 2
    centre = (only_a - only_b) / padded
    margin = _Z * math.sqrt(only_a + only_b + 1 - padded * centre**2) / padded
    return Interval(
        value=(only_a - only_b) / len(a_right), low=centre - margin, high=centre + margin
    )
