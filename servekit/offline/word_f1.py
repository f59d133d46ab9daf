"""Word F1: how well the words that were read match the true ones, in any order."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from servekit.offline.accuracy import Estimate

_RESAMPLES = 5000


class WordCounts(NamedTuple):
    right: int
    read: int
    true: int


def count_words(read: str, truth: str) -> WordCounts:
    read_words, true_words = _words(read), _words(truth)
    return WordCounts((read_words & true_words).total(), read_words.total(), true_words.total())


def word_f1(files: Sequence[WordCounts]) -> Estimate:
    """Words are summed over the files. The interval resamples files, whose words err together."""
    counts = np.array(files)
    rng = np.random.default_rng(0)
    resampled = [
        _f1(*counts[rng.integers(len(counts), size=len(counts))].sum(axis=0))
        for _ in range(_RESAMPLES)
    ]
    low, high = np.quantile(resampled, [0.025, 0.975])
    return Estimate(_f1(*counts.sum(axis=0)), float(low), float(high))


def _f1(right: int, read: int, true: int) -> float:
    return float(2 * right / (read + true)) if read + true else 1.0


def _words(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold()))
