"""Correcting the profiles by a short real run of one machine, near its predicted limit."""

import math
from collections.abc import Callable

from servekit.bench.analysis.result import Result
from servekit.common.intervals import Interval
from servekit.planning.simulation import Simulator, highest_passing
from servekit.planning.workload import Rates, scaled, slowed

# Shares of the predicted limit. Near it p99 rises steeply, so a short run pins the costs down.
_LOADS = (0.85, 0.5)
_LEAST, _MOST = 0.5, 3.0
_MOST_ERRORS = 0.01


def calibrate(rates: Rates, simulator: Simulator, measure: Callable[[Rates], Result]) -> Interval:
    """The factor on every cost at which the simulation's p99s are the measured ones. It is unknown
    if no model gets enough replies, or if the load generator can't keep up."""
    limit = simulator.headroom(rates, with_generator=True)
    for share in _LOADS:
        result = measure(sent := scaled(rates, share * limit))
        is_overloaded = result.summary.errors > _MOST_ERRORS * result.summary.requests
        if not is_overloaded and all(run.valid for run in result.runs):
            return _fit(sent, simulator, result)
    return Interval()


def _fit(rates: Rates, simulator: Simulator, result: Result) -> Interval:
    known = {name: each for name, each in result.models.items() if each.p99_ms.high}

    def mean_log(p99_ms: dict[str, float]) -> float:
        return sum(each.requests * math.log(p99_ms[name]) for name, each in known.items())

    def factor_for(bound: str) -> float:
        measured = mean_log({name: getattr(each.p99_ms, bound) for name, each in known.items()})

        def is_quicker(factor: float) -> bool:
            outcome = simulator.run(slowed(rates, factor), with_generator=True)
            return mean_log({m.name: 1000 * p99 for m, p99 in outcome.p99.items()}) <= measured

        return round(highest_passing(is_quicker, _LEAST, _MOST, precision=1.01), 3)

    if not known:
        return Interval()
    low, value, high = sorted(map(factor_for, ("low", "value", "high")))
    return Interval(value=value, low=low, high=high)
