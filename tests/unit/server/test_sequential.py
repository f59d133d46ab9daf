"""The canary's tests, on simulated traffic that is judged after every batch."""

from collections import Counter

import numpy as np
import pytest

from servekit.deploy.sequential import Judge, Trial, Verdict

RUNS = 100


def verdict(seed, share, old_errors, new_errors, slowdown):
    """Batches vary in size, and the machine's speed drifts by half."""
    rng, judge = np.random.default_rng(seed), Judge(share)
    for number in range(20_000):
        is_new, size = rng.random() < share, int(rng.integers(1, 5))
        seconds = size * rng.lognormal(0, 0.3) * (1 + 0.25 * np.sin(number / 100))
        failed = rng.binomial(size, new_errors if is_new else old_errors)
        seconds *= slowdown if is_new else 1
        judge.add(Trial(is_new=is_new, requests=size, failed=failed, seconds=seconds))
        if judge.verdict:
            return judge.verdict
    return None


@pytest.mark.parametrize("share", [0.1, 0.5])
@pytest.mark.parametrize(
    ("versions", "right"),
    [
        ((0, 0, 1), Verdict.AS_GOOD),
        ((0.02, 0.02, 1), Verdict.AS_GOOD),
        ((0, 0.05, 1), Verdict.MORE_ERRORS),
        ((0, 0, 2), Verdict.SLOWER),
    ],
)
def test_the_verdict_is_right_at_least_95_times_in_100(share, versions, right):
    verdicts = Counter(verdict(seed, share, *versions) for seed in range(RUNS))
    print(verdicts)
    assert verdicts[right] >= 0.95 * RUNS
