"""Whether a lower precision keeps a classifier's accuracy. It is judged on the network's own
outputs, so that any handler can use it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from servekit.common.intervals import paired_difference, proportion
from servekit.runtime.types import NDArray
from servekit.tasks.base import Finding
from servekit.tasks.classifier.tags import mean_average_precision

_MIN_SHARE = 0.99  # of fp32's score
_MIN_AGREEMENT = 0.95
# With fewer right answers than this, a share of fp32's top-1 would pass almost anything.
_MIN_RIGHT_ANSWERS = 10


class Outputs(NamedTuple):
    """One held-out image's."""

    classes: frozenset[int]
    fp32: NDArray
    lower: NDArray


def judge_classes(rows: Sequence[Outputs], middle: float | None, precision: str) -> Finding:
    """`middle` is the output that scores 0.5, if each label is scored by itself."""
    if middle is not None and any(len(each.classes) > 1 for each in rows):
        return _by_average_precision(rows, precision)
    finding = (
        _by_top1(rows, precision)
        if rows[0].fp32.size > 1
        else Finding(True, "", f"{len(rows)} images")
    )
    if middle is None or not finding.passed:
        return finding
    same = [np.array_equal(each.fp32 > middle, each.lower > middle) for each in rows]
    return _by_agreement(same, f"{finding.text}; the same labels score over 0.5")


def _by_top1(rows: Sequence[Outputs], precision: str) -> Finding:
    fp32 = [int(each.fp32.argmax()) in each.classes for each in rows]
    lower = [int(each.lower.argmax()) in each.classes for each in rows]
    if sum(fp32) < _MIN_RIGHT_ANSWERS:
        return _by_agreement(
            [bool(each.fp32.argmax() == each.lower.argmax()) for each in rows],
            f"{len(rows)} held-out images, with no labels that fit the model: {precision} agrees "
            "with fp32's top-1",
        )
    return Finding(
        sum(lower) >= _MIN_SHARE * sum(fp32),
        f"{_MIN_SHARE:.0%} of fp32's top-1",
        f"top-1 on {len(rows)} held-out images: fp32 {np.mean(fp32):.1%}, {precision} "
        f"{np.mean(lower):.1%}; paired difference "
        f"{paired_difference(lower, fp32).describe('+.1f', 100, ' points')}",
    )


def _by_average_precision(rows: Sequence[Outputs], precision: str) -> Finding:
    truth = np.array([[n in each.classes for n in range(each.fp32.size)] for each in rows])
    fp32 = mean_average_precision(truth, np.array([each.fp32 for each in rows]))
    lower = mean_average_precision(truth, np.array([each.lower for each in rows]))
    return Finding(
        lower >= _MIN_SHARE * fp32,
        f"{_MIN_SHARE:.0%} of fp32's mean average precision",
        f"mean average precision on {len(rows)} held-out images: fp32 {fp32:.1%}, "
        f"{precision} {lower:.1%}",
    )


def _by_agreement(same: Sequence[bool], subject: str) -> Finding:
    share = proportion(sum(same), len(same)).describe(".1%")
    passed = sum(same) / len(same) >= _MIN_AGREEMENT
    return Finding(passed, f"{_MIN_AGREEMENT:.0%} agreement", f"{subject} on {share}")
