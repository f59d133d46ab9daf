"""Finding a placement that meets every target: pack, simulate, tighten what failed, and repeat."""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from servekit.common.errors import UserError
from servekit.common.memory import MIB
from servekit.planning.emptying import empty_lightest
from servekit.planning.kinds import LEVELS, Conditions, Item, Sleepers
from servekit.planning.packing import Bin, pack
from servekit.planning.simulation import RAREST, Simulator
from servekit.planning.workload import Machine, Model, Rates, scaled

_LIGHT = 0.02  # of a model's peak rate
_SMALL = 0.1  # of its peak rate; up to this, a model hardly waits for itself
_OPEN_ROUNDS = 2  # after these, a machine that passes is kept as it is


class Placement(NamedTuple):
    machines: list[Rates]  # at the traffic file's rates
    lower_bound: int
    one_each: int  # the machines needed if no two models shared one
    impossible: dict[str, str]  # by model, why its target can't be met


def place(models: Sequence[Model], simulator: Simulator, growth: float) -> Placement:
    """Every target that can be met is met at `growth` times the models' rates."""
    alone = _SoloTrials(simulator)
    impossible = {each.name: why for each in models if (why := alone.why_impossible(each))}
    models = [replace(each, p99_ms=None) if each.name in impossible else each for each in models]
    items = [alone.item(each, max(growth * each.rate, RAREST)) for each in models]
    one_each = sum(math.ceil(each.rate / each.most_rate) for each in items)
    kept: list[Rates] = []
    waiting, rounds = items, 0
    while waiting:
        rounds += 1
        for item in (each for each in waiting if not each.best_kind.level):
            kept += _own_machines(item, simulator)
        waiting = [each for each in waiting if each.best_kind.level]
        bins = pack(waiting, simulator.machine).bins
        failed = [each for each in bins if not _check_and_tighten(each, simulator, items)]
        if rounds >= _OPEN_ROUNDS or not failed:
            kept += [each.by_model for each in bins if each not in failed]
            waiting = _items_in(failed)
    sharing = [each for each in items if each.best_kind.level]
    lower_bound = len(items) - len(sharing) + pack(sharing, simulator.machine).lower_bound
    kept = empty_lightest(kept, simulator)
    if len(kept) > one_each:  # the packing's cautious limits may cost more than sharing saves
        apart = [rates for each in items for rates in _own_machines(each, simulator)]
        kept, one_each = min(kept, apart, key=len), len(apart)
    shrinking = {each.model: each.model.rate / each.rate for each in items}
    machines = [{model: rate * shrinking[model] for model, rate in rates.items()} for rates in kept]
    return Placement(machines, min(lower_bound, len(machines)), one_each, impossible)


def resource_bound(models: Sequence[Model], machine: Machine, growth: float) -> int:
    """The machines that full batches and the pinned models need, whatever the targets."""
    cores = sum(growth * each.rate * each.profile.least_cpu_seconds for each in models)
    pinned = sum(each.awake_bytes(0, machine) for each in models if each.is_pinned)
    return max(1, math.ceil(cores / machine.cores), math.ceil(pinned / machine.room))


def _check_and_tighten(placed: Bin, simulator: Simulator, items: Sequence[Item]) -> bool:
    """Lower the load until each model that missed meets its target. Note that level for it, and for
    the `items` that must fail there too."""
    rates, by_model = placed.by_model, {item.model: item for item in placed.rates}
    if not (missed := {by_model[each] for each in simulator.run(rates).missed}):
        return True
    load, found = placed.cpu * placed.kind.level, dict.fromkeys(missed, 0.0)
    for level in (each for each in LEVELS if each < load - 0.01):
        still = {by_model[each] for each in simulator.run(scaled(rates, level / load)).missed}
        found |= dict.fromkeys(missed - still, level)
        if not (missed := missed & still):
            break
    has_slow_models = any(each.is_slow for each in placed.rates)
    for item, level in found.items():
        sleepers = placed.kind.conditions(item, placed.rates[item]).sleepers
        conditions = Conditions(sleepers, has_slow_models)
        alike = [each for each in items if each.fails_wherever(item.model, placed.rates[item])]
        for each in [item, *alike] if level else [item]:
            each.levels[conditions] = min(level, each.level(conditions))
    return False


def _own_machines(item: Item, simulator: Simulator) -> list[Rates]:
    """For a model that misses its target beside others, however light their load."""
    parts = math.ceil(item.rate / item.most_rate)
    light = _LIGHT * item.model.peak_rate(simulator.machine)
    while item.rate / parts > light and simulator.run({item.model: item.rate / parts}).missed:
        parts += 1
    return [{item.model: item.rate / parts} for _ in range(parts)]


def _items_in(bins: Sequence[Bin]) -> list[Item]:
    """The models of these bins, each with the part of its rate that they carry."""
    rates: dict[Item, float] = {}
    for each in bins:
        for item, rate in each.rates.items():
            rates[item] = rates.get(item, 0) + rate
    return [replace(item, rate=rate) for item, rate in rates.items()]


class _SoloTrials:
    """How each model does on a machine of its own. Models that cost the same share the answers."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self._machine = simulator, simulator.machine
        self._known: dict[object, float] = {}

    def why_impossible(self, model: Model) -> str | None:
        profile, machine = model.profile, self._machine
        if (need := model.awake_bytes(0, machine)) > machine.room:
            raise UserError(
                f"{model.name} needs {need // MIB:,} MiB, and the server leaves "
                f"{max(0, machine.room) // MIB:,.0f} of {machine.budget // MIB:,}. Raise --memory."
            )
        if not model.p99_ms or (p99 := self._p99(model, _LIGHT)) <= model.limit_seconds:
            return None
        delay = profile.batch_delay if profile.batch_size > 1 else 0
        fix = "lower its maxBatchDelay" if p99 - delay <= model.limit_seconds else "make it faster"
        return (
            f"{model.name} can't meet {model.p99_ms:,g} ms on any number of machines: its p99 is "
            f"{1000 * p99:,.0f} ms on an idle one. Raise its p99_ms, or {fix}."
        )

    def item(self, model: Model, rate: float) -> Item:
        peak, share = model.peak_rate(self._machine), _SMALL
        if rate > _SMALL * peak:
            first = bisect(LEVELS, False, key=lambda n: self._p99(model, n) <= model.limit_seconds)
            share = (*LEVELS, _LIGHT)[first]
        item = Item(model, rate, share * peak)
        if self._p99(model, _LIGHT) + model.profile.wake_seconds > model.limit_seconds:
            item.levels[Conditions(Sleepers.ITSELF, False)] = 0
        return item

    def _p99(self, model: Model, share: float) -> float:
        if (key := (model.profile, model.is_auto, share)) not in self._known:
            rates = {model: share * model.peak_rate(self._machine)}
            self._known[key] = self._simulator.run(rates, is_quick=share == _LIGHT).p99[model]
        return self._known[key]
