"""The intervals and the rate search, checked on simulated queues whose true figures are known."""

import math
from itertools import pairwise

import numpy as np
import pytest

from servekit.bench.analysis.assembly import assemble
from servekit.bench.analysis.comparison import verdict_of
from servekit.bench.analysis.runs import _SWINGS, Run, Sample, block_count
from servekit.bench.analysis.stats import (
    correlation_length,
    mean_interval,
    paired_ratio,
    quantile_interval,
    quantile_of,
    unpaired_ratio,
)
from servekit.bench.load.plan import Load, Target
from servekit.bench.load.rate_search import find_rate
from tests.unit.bench.test_analysis import steady_run

pytestmark = pytest.mark.slow

SERVICE_RATE, RATE, WARM_UP = 100, 50, 2


def queue(rng, seconds, rate=RATE):
    """Due and end times at one server with exponential service, by Lindley's recursion."""
    due = np.sort(rng.uniform(-WARM_UP, seconds, rng.poisson(rate * (seconds + WARM_UP))))
    service = rng.exponential(1 / SERVICE_RATE, len(due))
    work = np.cumsum(service)
    return due, work + np.maximum.accumulate(due - work + service)


def simulated_run(rng, seconds, rate=RATE):
    due, end = (times.tolist() for times in queue(rng, seconds, rate))
    samples = [Sample("m", d, d, e, 1) for d, e in zip(due, end, strict=True)]
    return Run(Load(mode="rate", amount=rate), samples, seconds)


def intervals(queues, seconds):
    """Throughput and p95 as `summarise` gives them, and whether the runs are called too short,
    quickly enough for thousands of trials."""
    whole = [(end - due)[due >= 0] for due, end in queues]
    shortest = _SWINGS * correlation_length(whole) * seconds * len(whole) / sum(map(len, whole))
    blocks = block_count(seconds, shortest) if len(queues) == 1 else 1
    edges = list(pairwise(np.linspace(0, seconds, blocks + 1)))
    rates = [np.sum((e >= a) & (e < b)) / (b - a) for _, e in queues for a, b in edges]
    latencies = [1000 * (e - d)[(d >= a) & (d < b)] for d, e in queues for a, b in edges]
    return mean_interval(rates), quantile_interval(latencies, 0.95), shortest > seconds / blocks


@pytest.mark.parametrize("rate", [50, 80])
@pytest.mark.parametrize(("runs", "seconds"), [(5, 10), (1, 60)])
def test_the_quick_intervals_and_warnings_are_the_reported_ones(runs, seconds, rate):
    one, twin = np.random.default_rng(0), np.random.default_rng(0)
    made = [simulated_run(one, seconds, rate) for _ in range(runs)]
    result = assemble([Target(model="m", urls=[])], {}, made, made[0].load, WARM_UP)
    queues = [queue(twin, seconds, rate) for _ in range(runs)]
    throughput, p95, is_too_short = intervals(queues, seconds)
    assert dict(result.summary.throughput) == pytest.approx(dict(throughput))
    assert dict(result.summary.p95_ms) == pytest.approx(dict(p95))
    assert any("too short" in each for each in result.warnings) == is_too_short == (rate == 80)


@pytest.mark.parametrize(
    ("rate", "runs", "seconds", "is_enough"),
    [
        (50, 5, 10, True),
        (50, 1, 60, True),
        (80, 5, 10, False),
        (80, 1, 60, False),
        (80, 5, 60, True),
        (80, 1, 300, True),
    ],
)
def test_intervals_cover_the_truth_or_the_result_warns(rate, runs, seconds, is_enough):
    rng = np.random.default_rng(0)
    true_p95_ms = 1000 * math.log(20) / (SERVICE_RATE - rate)  # M/M/1 waits are exponential
    queues = ([queue(rng, seconds, rate) for _ in range(runs)] for _ in range(1500))
    throughputs, p95s, warnings = zip(*(intervals(each, seconds) for each in queues), strict=True)
    assert np.mean(warnings) < 0.2 if is_enough else np.mean(warnings) > 0.8
    for truth, results in ((rate, throughputs), (true_p95_ms, p95s)):
        covers = np.array([each.low <= truth <= each.high for each in results])
        print(f"{covers.mean():.1%} cover, {np.mean(warnings):.1%} warn, ", end="")
        print(f"{np.mean(covers | warnings):.1%} do either")
        assert 0.93 <= covers.mean() <= 0.98 if is_enough else np.mean(covers | warnings) >= 0.93


@pytest.mark.parametrize("ratio_of", [paired_ratio, unpaired_ratio])
@pytest.mark.parametrize("metric", ["throughput", "p95"])
def test_a_against_a_is_called_different_about_5_times_in_100(ratio_of, metric):
    rng = np.random.default_rng(1)

    def measure():
        due, end = queue(rng, 5)
        if metric == "throughput":
            return np.count_nonzero((end >= 0) & (end <= 5))
        return quantile_of((end - due)[due >= 0], 0.95)

    def side():
        return [measure() for _ in range(10)]

    different = np.mean([verdict_of(ratio_of(side(), side())) != "can't tell" for _ in range(1000)])
    print(f"{different:.1%}")
    assert 0.03 <= different <= 0.07


@pytest.mark.parametrize(("seed", "closed_loop_rate"), [(0, 100), (1, 100), (2, 100), (3, 10)])
def test_the_search_finds_a_rate_near_the_true_limit_and_not_past_it(seed, closed_loop_rate):
    rng = np.random.default_rng(seed)

    def run(load, seconds):
        if load.mode == "rate":
            return simulated_run(rng, seconds, load.amount)
        return steady_run([10 * load.amount] * 10 * closed_loop_rate)

    found = find_rate(run, limit_ms=115, seconds=60, runs=5)
    true_limit = SERVICE_RATE - math.log(100) / 0.115
    assert found.goal.met
    assert 0.65 * true_limit <= found.load.amount <= true_limit
