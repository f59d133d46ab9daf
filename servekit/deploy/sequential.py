"""Judges a canary by tests that stay valid however often they are checked.

Each test bets against its null hypothesis, and rejects it once the stake has grown 1 / _RISK times.
By Ville's inequality, a true hypothesis is ever rejected with a chance of at most _RISK. The bets
rest only on the front's random choice of a version, so drifting load does not upset them.
"""

from collections import deque
from enum import Enum

import numpy as np

from servekit.front.reports import Message

ERROR_MARGIN = 0.04  # a promoted version fails fewer than this share more of its requests
SLOWDOWN = 1.4  # and takes less than this many times as long

_RISK = 0.02
_BET_SIZES = np.array([0.02, 0.05, 0.1, 0.2, 0.4, 0.65, 0.9])  # as shares of the stake
_RECENT = 200


class Trial(Message):
    """One batch, which one of the two versions answered."""

    is_new: bool
    requests: int
    failed: int
    seconds: float  # in a worker


class Verdict(Enum):
    MORE_ERRORS = "it fails more requests"
    SLOWER = f"it takes over {SLOWDOWN} times as long"
    AS_GOOD = (
        f"its error rate is within {100 * ERROR_MARGIN:.0f} points of the old one's, and it takes "
        f"under {SLOWDOWN} times as long"
    )


class _Bet:
    """Evidence that the mean of some values is above zero. No value is below -`lowest`."""

    def __init__(self, lowest: float) -> None:
        self._rates = _BET_SIZES / lowest
        self._stakes = np.ones(len(_BET_SIZES))
        self.is_won = False

    def add(self, value: float) -> None:
        if not self.is_won:
            self._stakes *= 1 + self._rates * value
            self.is_won = bool(self._stakes.mean() >= 1 / _RISK)


class Judge:
    def __init__(self, share: float) -> None:
        """`share` is each batch's chance of going to the new version."""
        self._weights = {True: 1 / share, False: -1 / (1 - share)}
        widest = max(1 / share, 1 / (1 - share))
        self._more_errors, self._few_errors = _Bet(1 / (1 - share)), _Bet(1 / share)
        self._slower, self._not_slower = _Bet(widest / 2), _Bet(widest / 2)
        self._old_seconds: deque[float] = deque(maxlen=_RECENT)

    def add(self, trial: Trial) -> None:
        # Weighted so, a figure's expected value is the new version's mean less the old one's.
        weight = self._weights[trial.is_new]
        extra_errors = weight * trial.failed / trial.requests
        self._more_errors.add(extra_errors)
        self._few_errors.add(ERROR_MARGIN - extra_errors)
        if trial.failed == trial.requests:
            return
        seconds = trial.seconds / trial.requests
        if self._old_seconds:
            allowed = seconds / SLOWDOWN if trial.is_new else seconds
            rank = np.sign(allowed - np.array(self._old_seconds)).mean() / 2
            self._slower.add(weight * rank)
            self._not_slower.add(-weight * rank)
        if not trial.is_new:
            self._old_seconds.append(seconds)

    @property
    def verdict(self) -> Verdict | None:
        if self._more_errors.is_won:
            return Verdict.MORE_ERRORS
        if self._slower.is_won:
            return Verdict.SLOWER
        return Verdict.AS_GOOD if self._few_errors.is_won and self._not_slower.is_won else None
