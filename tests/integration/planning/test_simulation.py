"""The simulator against queueing theory, and the search on top of it."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from servekit.common.errors import UserError
from servekit.common.intervals import Interval
from servekit.planning import search
from servekit.planning.calibration import calibrate
from servekit.planning.emptying import empty_lightest
from servekit.planning.planner import Planner
from servekit.planning.simulation import simulating
from servekit.planning.workload import Model, slowed
from tests.profiles import MACHINE, MIB, profile

EXPONENTIAL = tuple(-np.log((np.arange(2000) + 0.5) / 2000))


@pytest.fixture(scope="module")
def simulator():
    with simulating(MACHINE) as simulator:
        yield simulator


def run(simulator, *models):
    return simulator.run({each: each.rate for each in models})


def plan(simulator, models, growth=1):
    return Planner(MACHINE.budget, MACHINE.cores, growth).plan(models, simulator)[0]


def test_one_worker_is_an_m_m_1_queue(simulator):
    model = Model("m", 50, 200, profile(10, costs=EXPONENTIAL), is_auto=False)
    outcome = run(simulator, model)
    assert outcome.p99[model] == pytest.approx(math.log(100) / (100 - 50), rel=0.12)
    assert outcome.busy_cores == pytest.approx(0.5, rel=0.03)
    highest_rate = 100 - math.log(100) / 0.2
    assert simulator.headroom({model: 50}) == pytest.approx(highest_rate / 50, rel=0.08)


def test_a_quiet_models_replayed_latency_is_an_m_m_1_queues_too(simulator):
    slow = Model("slow", 0.25, None, profile(2000, costs=EXPONENTIAL), is_auto=False)
    hot = Model("hot", 200, None, profile(0.1), is_auto=False)  # it ends the run after 100 s
    assert run(simulator, slow, hot).p99[slow] == pytest.approx(math.log(100) / 0.25, rel=0.3)


def test_workers_follow_traffic_up_to_the_cores(simulator):
    auto = Model("m", 150, 500, profile(10))
    assert not run(simulator, auto).missed
    assert run(simulator, replace(auto, is_auto=False)).missed
    assert run(simulator, replace(auto, rate=220)).missed


def test_batches_raise_capacity_and_a_lone_request_waits_for_one(simulator):
    batching = profile(1, batch_seconds=0.02, batch_size=16, batch_delay=0.05)
    model = Model("m", 300, 200, batching, is_auto=False)
    assert not run(simulator, model).missed
    (lone,) = run(simulator, replace(model, rate=0.01)).p99.values()
    assert lone == pytest.approx(0.05 + 0.021, rel=0.05)


def test_priority_decides_who_waits(simulator):
    low, high = (Model(each, 95, None, profile(10), priority=each) for each in ("low", "high"))
    p99 = run(simulator, low, high).p99
    assert p99[low] > 2 * p99[high]


def test_the_wakes_are_those_of_a_least_recently_used_cache(simulator):
    models = [Model(f"m{n}", 0.02, None, profile(10)) for n in range(100)]
    models.append(pinned := Model("pinned", 0.02, None, profile(10), is_pinned=True))
    outcome = run(simulator, *models)
    awake = MACHINE.room // (50 * MIB) - 1
    assert outcome.wake_rate == pytest.approx(2 * (1 - awake / 100), rel=0.15)
    assert outcome.p99[pinned] < 0.3 < outcome.p99[models[0]]


def test_a_plan_meets_every_target_with_its_growth_and_says_which_none_can(simulator):
    quick, slow = profile(10, costs=EXPONENTIAL), profile(2000)
    models = [Model("hot", 400, 150, quick), Model("ocr", 0.3, 15_000, slow)]
    models += [Model("hasty", 1, 20, quick), Model("unused", 0, 100, quick)]
    models += [Model(f"tail{n}", 0.01, 3000, quick) for n in range(60)]
    planned = plan(simulator, models, growth=1.2)
    assert 3 <= planned.resource_bound <= planned.lower_bound <= len(planned.machines) <= 6
    assert planned.one_each >= 66
    assert list(planned.impossible) == ["hasty"]
    assert "on an idle one" in planned.impossible["hasty"]
    for model in models:
        shares = [m.models[model.name] for m in planned.machines if model.name in m.models]
        assert shares
        assert sum(each.rate for each in shares) == pytest.approx(model.rate, rel=1e-4)
        assert all(each.p99_ms <= model.p99_ms for each in shares) != (model.name == "hasty")
    assert [each.headroom for each in planned.machines] == sorted(
        max(each.headroom, 1.2) for each in planned.machines
    )


def test_quiet_models_that_never_sleep_get_the_memory_that_they_need(simulator):
    large = profile(10, worker_bytes=485 * MIB)  # three fit on a machine
    models = [Model(f"m{n}", 0.001, 900, large, is_pinned=True) for n in range(7)]
    planned = plan(simulator, [*models, Model("sleeper", 0.001, 900, large)])
    assert len(planned.machines) == 3
    assert all(len(each.models) <= 3 for each in planned.machines)


def test_a_machine_is_emptied_only_if_the_others_have_room(simulator):
    hot, tail = Model("hot", 0, 900, profile(10)), Model("tail", 0, 900, profile(10))
    saved = empty_lightest([{hot: 130}, {hot: 130}, {hot: 50, tail: 5}], simulator)
    assert len(saved) == 2
    assert [sum(each.get(m, 0) for each in saved) for m in (hot, tail)] == pytest.approx([310, 5])
    assert len(empty_lightest([{hot: 150}, {hot: 150}, {hot: 120}], simulator)) == 3


def test_a_model_that_fits_on_no_machine_is_named(simulator):
    with pytest.raises(UserError, match=r"huge needs 4,015 MiB.*Raise --memory"):
        plan(simulator, [Model("huge", 1, None, profile(10, worker_bytes=4000 * MIB))])


@pytest.mark.parametrize("factor", [0.7, 1.1])
def test_a_calibration_recovers_the_real_costs(simulator, factor):
    def measure(rates):
        (seconds,) = simulator.run(slowed(rates, factor), with_generator=True).p99.values()
        p99 = Interval(value=1000 * seconds, low=800 * seconds, high=1250 * seconds)
        own = SimpleNamespace(p99_ms=p99, requests=1000, errors=0)
        return SimpleNamespace(models={"m": own}, summary=own, runs=[])

    model = Model("m", 100, 200, profile(10, costs=EXPONENTIAL), is_auto=False)
    costs = calibrate({model: 50}, simulator, measure)
    assert costs.low < costs.value == pytest.approx(factor, rel=0.03)
    planned, _ = Planner(MACHINE.budget, MACHINE.cores, 1.2).plan([model], simulator, costs)
    assert all(1.2 <= e.headroom_low < e.headroom < e.headroom_high for e in planned.machines)


def test_a_plan_never_needs_more_machines_than_one_for_each_model(simulator, monkeypatch):
    models = [Model(f"m{number}", 60, 500, profile(10)) for number in range(3)]
    monkeypatch.setattr(search, "empty_lightest", lambda machines, _: 10 * machines)
    planned = plan(simulator, models)
    assert len(planned.machines) == planned.one_each == 3
