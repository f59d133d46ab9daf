"""The frozen winner against the current settings, on fresh runs. Only these are reported."""

import math
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from statistics import geometric_mean

from servekit.bench.assembly import MIN_RUNS, assemble, latency_goal
from servekit.bench.plan import Load
from servekit.bench.result import Result
from servekit.bench.runs import Run
from servekit.bench.stats import Interval, paired_ratio, samples_needed
from servekit.bench.tuning import scoring
from servekit.bench.tuning.breakdown import Breakdown, server_ms
from servekit.bench.tuning.lab import RealLab
from servekit.bench.tuning.rig import Served
from servekit.bench.tuning.space import Candidate
from servekit.errors import UserError

_ROUNDS, _FEWEST_ROUNDS = 10, 3
_LONGEST_RUN = 1.5  # times a trial's
_REPORT_SECONDS = 4
_SAFETY = 0.92
_FIRST_RATE_SHARE = 0.55  # of the time left; the rest is for a lower rate
_STEP_DOWN = 0.75


class OutOfBudget(UserError):
    """No time is left for enough rounds."""


@dataclass
class Side:
    candidate: Candidate
    load: Load
    capacity: float
    breakdown: Breakdown
    runs: list[Run] = field(default_factory=list)
    served: Served | None = None
    memory_mib: float = 0.0


class Proof:
    def __init__(
        self, lab: RealLab, networks: Collection[str], on_run: Callable[[Candidate, Run], None]
    ) -> None:
        self._lab = lab
        self._networks = networks
        self._on_run = on_run
        self._p99_ms = lab.aim.p99_ms
        self._seed = 1000  # beyond those of the search

    def run(self, candidates: list[Candidate]) -> list[Side]:
        """The winner comes first, and then the current settings if they are others that work."""
        self._lab.keep(candidates)
        if not self._p99_ms:
            load = scoring.saturating(*candidates)
            return self._play([self._side(each, load) for each in candidates])
        sides = [self._side(each, self._rate_of(each)) for each in candidates]
        self._play(sides, _FIRST_RATE_SHARE)
        if self.meets_target(sides[0]) or scoring.is_lightest(sides[0].load, sides[0].capacity):
            return sides
        lower = [scoring.open_loop(_STEP_DOWN * s.load.amount, s.capacity) for s in sides]
        try:
            return self._play(list(map(self._side, candidates, lower)))
        except OutOfBudget:
            return sides

    def meets_target(self, side: Side) -> bool:
        return self._p99_ms is None or latency_goal(side.runs, 0.99, self._p99_ms).met

    def never_meets_target(self, side: Side) -> bool:
        """Too slow in every round, at the lightest load."""
        if self._p99_ms is None or not scoring.is_lightest(side.load, side.capacity):
            return False
        return all((run.figures().p99_ms or 0) > self._p99_ms for run in side.runs)

    def gain(self, winner: Side, current: Side) -> Interval:
        def score(side: Side, run: Run) -> float:
            if self._p99_ms:
                return scoring.rate_within(run, side.capacity, self._p99_ms)
            return scoring.smooth_throughput(run)

        return paired_ratio(*([score(s, run) for run in s.runs] for s in (winner, current)))

    def result(self, side: Side) -> Result:
        assert side.served
        target, warm_up = side.served.target, self._lab.warm_up(side.candidate, side.load)
        settings = side.served.settings
        result = assemble([target], {target.model: settings}, side.runs, side.load, warm_up)
        if self._p99_ms:
            result.goals = [latency_goal(side.runs, 0.99, self._p99_ms)]
        return result

    def _side(self, candidate: Candidate, load: Load) -> Side:
        capacity = self._lab.trials_of(candidate)[-1].capacity or 0
        return Side(candidate, load, capacity, Breakdown(self._networks))

    def _rate_of(self, candidate: Candidate) -> Load:
        trials = self._lab.trials_of(candidate)
        return scoring.open_loop(geometric_mean(t.score for t in trials), trials[-1].capacity or 0)

    def _play(self, sides: list[Side], share: float = 1.0) -> list[Side]:
        rounds, seconds = self._plan(sides, share)
        for _ in range(rounds):
            self._seed += 1
            for side in random.sample(sides, len(sides)):
                side.served = self._lab.serve(side.candidate)
                client = side.served.server.client
                before = server_ms(client)
                run = self._lab.run(side.candidate, side.load, seconds, self._seed)
                side.runs.append(run)
                side.breakdown.add(run, server_ms(client) - before)
                side.memory_mib = max(side.memory_mib, self._lab.rig.memory_mib(side.candidate))
                self._on_run(side.candidate, run)
        return sides

    def _plan(self, sides: list[Side], share: float) -> tuple[int, float]:
        """The count of rounds and a run's seconds, fixed beforehand so that no lead ends them."""
        lab = self._lab
        left = lab.left - _REPORT_SECONDS
        left = _SAFETY * (left - sum(lab.start_cost(side.candidate) for side in sides))
        overhead = sum(lab.overhead(side.candidate, side.load) for side in sides)
        shortest = max(lab.shortest_run(side.candidate, side.load) for side in sides)
        one_round = overhead + len(sides) * shortest
        if left < _FEWEST_ROUNDS * one_round:
            needed = lab.aim.budget_seconds - left + MIN_RUNS * one_round / _SAFETY
            raise OutOfBudget(
                "The budget leaves too little time to prove a gain. The trials are kept: run it "
                f"again with --budget {math.ceil(1.5 * needed / 60)} or more."
            )
        rounds, longest = min(_ROUNDS, int(left / one_round)), _LONGEST_RUN * shortest
        if self._p99_ms:  # few long runs, since each has to show a tail
            rounds = min(rounds, MIN_RUNS + 1)
            needed = 1.25 * samples_needed(0.99) / rounds / sides[0].load.amount
            longest = max(needed, (share * left / rounds - overhead) / len(sides), shortest)
        return rounds, min(longest, (left / rounds - overhead) / len(sides))
