"""Metrics for labels that are scored one by one. Rows are images, and columns are labels."""

from collections.abc import Callable, Sequence

import numpy as np

from servekit.common.intervals import Interval
from servekit.runtime.types import NDArray

_RESAMPLES, _FEWEST_RESAMPLES = 1000, 100
_LABEL_RESAMPLES = 10_000  # what a few seconds allow

Metric = Callable[[NDArray, NDArray], float]


def mean_average_precision(truth: NDArray, scores: NDArray) -> float:
    """Over the labels that some image has."""
    from sklearn.metrics import average_precision_score

    labels = np.flatnonzero(truth.any(axis=0))
    each = [average_precision_score(truth[:, label], scores[:, label]) for label in labels]
    return float(np.mean(each)) if each else np.nan


def roc_auc(truth: NDArray, scores: NDArray) -> float:
    """Of the last label, which is a binary model's positive one."""
    from sklearn.metrics import roc_auc_score

    has_both = 0 < truth[:, -1].sum() < len(truth)
    return float(roc_auc_score(truth[:, -1], scores[:, -1])) if has_both else np.nan


def with_interval(metric: Metric, truth: NDArray, scores: NDArray) -> Interval:
    """A percentile bootstrap over the images."""
    if np.isnan(value := metric(truth, scores)):
        return Interval()
    count = np.clip(_LABEL_RESAMPLES // truth.any(axis=0).sum(), _FEWEST_RESAMPLES, _RESAMPLES)
    resamples = np.random.default_rng(0).integers(len(truth), size=(count, len(truth)))
    low, high = np.nanquantile([metric(truth[r], scores[r]) for r in resamples], [0.025, 0.975])
    return Interval(value=value, low=min(low, value), high=max(high, value))


def label_table(
    labels: Sequence[str], truth: NDArray, scores: NDArray, thresholds: Sequence[float]
) -> list[tuple[str, ...]]:
    """Each label's precision and recall at its threshold, and at the one with the best F1."""
    rows: list[tuple[str, ...]] = [
        ("label", "images", "AP", "threshold", "precision", "recall", "best", "precision", "recall")
    ]
    for label in np.flatnonzero(truth.any(axis=0)).tolist():
        has, own = truth[:, label], scores[:, label]
        precision = mean_average_precision(has[:, None], own[:, None])
        cells = [labels[label], f"{has.sum():,}", f"{precision:.3f}"]
        for threshold in (thresholds[label], best_threshold(has, own)):
            given = own >= threshold
            right = (given & has).sum()
            cells += [f"{threshold:g}", f"{right / given.sum():.1%}" if given.any() else "-"]
            cells.append(f"{right / has.sum():.1%}")
        rows.append(tuple(cells))
    return rows


def best_threshold(has: NDArray, scores: NDArray) -> float:
    """The shortest number, near the middle of the gap between scores, that gives the best F1."""
    from sklearn.metrics import precision_recall_curve

    precision, recall, thresholds = precision_recall_curve(has, scores)
    best = thresholds[np.argmax((precision * recall / np.maximum(precision + recall, 1e-12))[:-1])]
    below = scores[scores < best].max(initial=0)
    rounded = (round(float(below + best) / 2, digits) for digits in range(2, 8))
    return next((each for each in rounded if below < each <= best), float(best))
