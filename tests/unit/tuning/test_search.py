"""The tuner's search, on simulated models whose true speeds are known."""

import math
import random

import pytest

from servekit.tuning.search import Search
from servekit.tuning.space import Candidate, Layout, Space
from servekit.tuning.state import Trial
from servekit.tuning.text import untried

POOR = Candidate.of(Layout(1, 1), 1)
START_SECONDS, RUN_SECONDS, SEARCH_SECONDS = 9, 5, 365  # as with the default budget


def random_surface(rng, cores):
    """A model with its own cost a batch, scaling over threads, cache cliff and idle time."""
    fixed, serial = rng.choice([0.02, 0.2, 1, 4]), rng.uniform(0.05, 0.6)
    cliff, idle = rng.choice([4, 8, 16, 64]), rng.choice([0, 0.1, 0.4])

    def speed(each):
        busy = each.workers * each.threads * (1 - idle)
        crowding = min(1, cores / busy) * 0.96 ** max(0, math.log2(busy / cores))
        seconds = (fixed + each.batch_size) * (serial + (1 - serial) / each.threads)
        seconds *= 1.15 ** max(0, math.log2(each.batch_size / cliff))
        return 50 * crowding * each.workers * each.batch_size / (seconds + each.delay_ms / 400)

    return speed


class SimulatedRunner:
    """Runs vary by `noise`, on a machine whose speed drifts by as much again."""

    def __init__(self, speed, rng, noise=0.04, failure=lambda candidate, round_number: None):
        self.trials, self.spent = [], 0
        self.speed, self.rng, self.noise, self.failure = speed, rng, noise, failure
        self.running, self.phase = set(), rng.uniform(0, 2 * math.pi)

    def cost(self, candidate):
        return RUN_SECONDS + START_SECONDS * (candidate not in self.running)

    def keep(self, candidates):
        self.running &= set(candidates)

    def measure(self, candidate, round_number):
        self.spent += self.cost(candidate)
        self.running.add(candidate)
        drift = self.noise * math.sin(self.phase + self.spent / 100)
        score = self.speed(candidate) * math.exp(self.rng.gauss(drift, self.noise))
        failure = self.failure(candidate, round_number)
        self.trials.append(
            Trial(
                candidate=candidate,
                round=round_number,
                score=0 if failure else score,
                capacity=score,
                memory_mib=400 + 400 * candidate.workers + 5 * candidate.batch_size,
                failure=failure,
                too_large=failure == "memory",
            )
        )


def search(runner, cores=2, seconds=SEARCH_SECONDS, seed=0, current=POOR):
    if not runner.trials:
        runner.measure(current, 0)
    return Search(
        runner, Space.for_machine(cores), current, seconds, random.Random(seed)
    ).find_winner()


def test_a_clear_loser_gets_one_trial_at_most_for_each_batch_size_and_the_order_is_shuffled():
    orders = set()
    for seed in range(10):
        runner = SimulatedRunner(lambda each: min(2, each.workers), random.Random(seed))
        search(runner, seed=seed)
        losers = [trial for trial in runner.trials if trial.candidate.workers == 1]
        assert len(losers) <= 4
        assert not any(trial.round for trial in losers)
        orders.add(tuple(trial.candidate for trial in runner.trials[:6]))
    assert len(orders) > 5


def test_among_equals_it_takes_the_least_memory_and_delay():
    runner = SimulatedRunner(lambda each: 50 * min(2, each.workers), random.Random(0), noise=0.002)
    assert search(runner) == Candidate.of(Layout(2, 1), 1)


def test_failures_are_passed_over():
    def failure(candidate, round_number):
        if candidate.workers > 2:
            return "memory"
        return "crash" if candidate.batch_size > 4 and round_number else None

    runner = SimulatedRunner(
        lambda c: c.workers * c.batch_size**0.1, random.Random(0), 0.002, failure
    )
    winner = search(runner, seconds=1000)
    assert winner.workers == 2
    assert not any(trial.failure for trial in runner.trials if trial.candidate == winner)
    assert {trial.failure for trial in runner.trials} == {None, "memory", "crash"}
    assert (
        search(SimulatedRunner(lambda _: 1, random.Random(0), failure=lambda *_: "crash")) is None
    )


@pytest.mark.parametrize("seconds", [0, 60])
def test_batch_1_is_tried_on_any_budget(seconds):
    runner = SimulatedRunner(lambda each: each.batch_size, random.Random(0))
    search(runner, seconds=seconds, current=Candidate.of(Layout(2, 1), 8))
    assert any(trial.candidate.batch_size == 1 for trial in runner.trials)


@pytest.mark.parametrize("kept", [1, 5, 12, -2])
def test_a_resumed_search_repeats_no_trial(kept):
    rng = random.Random(3)
    runner = SimulatedRunner(random_surface(rng, 2), rng)
    search(runner)
    before = runner.trials = runner.trials[:kept]
    before, runner.spent = list(before), (START_SECONDS + RUN_SECONDS) * len(before) / 2
    assert search(runner)
    assert runner.trials[: len(before)] == before
    assert len({(trial.candidate, trial.round) for trial in runner.trials}) == len(runner.trials)


@pytest.mark.parametrize("seed", range(5))
def test_a_small_budget_goes_to_the_likeliest_candidates_and_the_rest_are_named(seed):
    runner, space = (
        SimulatedRunner(lambda e: 50 * e.batch_size, random.Random(0)),
        Space.for_machine(2),
    )
    runner.measure(POOR, 0)
    winner = Search(runner, space, POOR, 30, random.Random(seed), most_seconds=75).find_winner()
    tried = {(each.candidate.workers, each.candidate.batch_size) for each in runner.trials}
    assert tried == {(1, 1), (1, 8), (2, 1), (2, 8)}
    assert (winner.batch_size, runner.spent <= 75) == (8, True)
    assert "batch 4; batch 16; 3 workers x 1 thread; 4 workers" in untried(space, runner.trials)
