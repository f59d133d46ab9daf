"""The supervisor's decisions, on made-up fleets."""

import itertools
import random
from pathlib import Path

import pytest

from servekit.common.errors import UserError
from servekit.common.memory import MIB, machine_bytes
from servekit.front.reports import WorkerReport
from servekit.supervisor.budget import Budget
from servekit.supervisor.messages import PoolUpdate
from servekit.supervisor.model_state import ModelState, shares_of_processes
from servekit.supervisor.policy import ScalingPass, back_off

BASE, BUDGET, CORES = 200 * MIB, 1000 * MIB, 4
_ids = itertools.count()


def model(name, mib=200, workers=0, limit=1, used=0, busy=False, queued=0, **traits):
    pool = PoolUpdate(
        id=name,
        name=name,
        version="1",
        folder=Path(),
        batch_size=1,
        limit=limit,
        queued=queued,
        waiting_since=used if queued else None,
        last_used=used,
        workers=[],
    )
    made = ModelState(pool, mib * MIB, mib * MIB, is_checked=True, is_awake=bool(workers), **traits)
    for _ in range(workers):
        add_worker(made, used, is_loaded=True, is_busy=busy)
    made.wanted = max(1, workers)
    return made


def add_worker(owner, now, **state):
    key = f"{owner.pool.id}-{next(_ids)}"
    owner.pool.workers.append(WorkerReport(id=key, pid=1, started=now, last_used=now, **state))
    owner.memory[key] = owner.size if state["is_loaded"] else 0


def decide(models, now, has_free_core=True):
    budget = Budget(size=BUDGET, ceiling=BUDGET)
    return ScalingPass(models, budget, BASE, CORES, now).decide(has_free_core)


def test_the_least_recently_used_goes_and_the_wake_waits_for_its_memory():
    fleet = [model("new", workers=1, used=9), model("old", workers=1, used=5)]
    fleet += [model("pinned", workers=1, is_pinned=True), model("asked", queued=1, used=10)]
    first = decide(fleet, 10)
    assert (first.woken, first.evicted, first.start) == (["asked"], ["old"], [])
    assert decide(fleet, 10.01).retire == []  # the room is already on its way
    fleet[1].pool.workers.clear()
    assert decide(fleet, 10.02).start == ["asked"]


def test_a_spare_worker_goes_before_any_model_sleeps():
    hot = model("hot", workers=2, limit=4, used=8, is_auto=True)
    decisions = decide([hot, model("old", workers=1), model("asked", queued=1, used=10)], 10)
    assert (len(hot.live), decisions.evicted) == (1, [])


def test_room_for_the_next_wake_is_made_once_this_one_has_been_answered():
    fleet = [model("old", 300, workers=1), model("new", 400, workers=1, used=10)]
    assert decide(fleet, 10.1).evicted == []
    assert decide(fleet, 10.5).evicted == ["old"]


def test_a_shared_process_is_divided_by_its_loaded_models_sizes():
    fleet = [model("small", 10, workers=1), model("large", 30, workers=1), model("loading")]
    add_worker(fleet[2], 0, is_loaded=False)
    shares = list(shares_of_processes(fleet).values())
    assert shares == pytest.approx([0.25, 0.75, 0], abs=1e-6)


def test_a_busy_model_keeps_its_room_for_a_turn():
    fleet = [model(name, workers=1, busy=True, queued=5, used=n) for n, name in enumerate("abc")]
    fleet.append(model("asked", queued=1, used=1))
    assert decide(fleet, 1.5).evicted == []
    assert decide(fleet, 10).evicted == ["a"]


def test_priority_decides_who_wakes_first():
    fleet = [model("normal", 500, queued=1), model("high", 500, queued=1, priority="high")]
    assert decide(fleet, 1).start == ["high"]


@pytest.mark.parametrize(
    ("is_auto", "has_free_core", "priority", "new"),
    [
        (True, True, "low", 2),
        (True, False, "normal", 0),
        (True, False, "high", 2),
        (False, True, "high", 0),
    ],
)
def test_a_backlog_doubles_auto_workers_if_cores_are_free_or_owed(
    is_auto, has_free_core, priority, new
):
    hot = model("hot", 50, 2, limit=8 if is_auto else 2, busy=True, queued=9, is_auto=is_auto)
    hot.priority, rival = priority, model("rival", 50, 2, limit=2, busy=True, queued=9)
    assert decide([hot, rival], 1, has_free_core).start == []
    assert decide([hot, rival], 1.3, has_free_core).start == ["hot"] * new


def test_quiet_gives_back_auto_workers_but_not_fixed_ones():
    auto, fixed = model("auto", 50, 3, limit=3, is_auto=True), model("fixed", 50, 3, limit=3)
    decide([auto, fixed], 60)
    assert (len(auto.live), len(fixed.live)) == (1, 3)


def test_a_model_that_cannot_fit_evicts_nothing():
    big, pinned = model("big", 300, limit=2, queued=1), model("p", 300, 1, is_pinned=True)
    decisions = decide([big, pinned, model("other", 50, workers=1)], 5)
    assert (decisions.start, decisions.retire) == ([], [])
    assert "needs 600 MiB for its 2 workers" in big.failure
    assert "`sleep: never` leave 500 of 1,000 MiB" in big.failure


def test_a_model_that_only_just_fits_is_loaded_and_stays():
    tight = model("tight", 780, queued=1)
    assert decide([tight], 1).start == ["tight"]
    add_worker(tight, 1, is_loaded=True)
    tight.pool.queued = 0
    assert decide([tight], 100).retire == []


def test_the_back_off_is_capped():
    assert back_off(1) < back_off(4) < back_off(20) == back_off(10**6) == 15


@pytest.mark.parametrize("seed", range(20))
def test_random_traffic_is_all_answered_within_the_budget(seed):
    rng = random.Random(seed)
    fleet = {
        str(n): model(
            str(n),
            rng.choice([30, 100, 300]),
            limit=rng.choice([1, 2]),
            is_auto=rng.random() < 0.5,
            priority=rng.choice(["high", "normal", "low"]),
        )
        for n in range(12)
    }
    for step in range(1200):
        now = step / 10
        for each in fleet.values():
            pool = each.pool
            pool.workers = [w for w in pool.workers if not w.is_ending]
            if step < 300 and rng.random() < 0.1:
                pool.queued, pool.last_used = pool.queued + rng.choice([1, 10]), now
            for worker in pool.workers:
                worker.is_loaded |= rng.random() < 0.5
                worker.is_busy = worker.is_loaded and pool.queued > 0
                if worker.is_busy:
                    pool.queued, worker.last_used = max(0, pool.queued - 10), now
            pool.waiting_since = (pool.waiting_since or now) if pool.queued else None
            each.memory = {w.id: each.size * w.is_loaded for w in pool.workers}
        for name in decide(list(fleet.values()), now).start:
            add_worker(fleet[name], now, is_loaded=False)
        assert BASE + sum(m.size * len(m.pool.workers) for m in fleet.values()) <= BUDGET
    assert not any(each.pool.queued or each.failure for each in fleet.values())


@pytest.mark.parametrize("written", ["0.5G", "512m", "512 MiB", "512MB", "512Mi", "536870912"])
def test_a_size_is_read_however_it_is_spelt(written):
    assert Budget.of(written).size == 512 * MIB


@pytest.mark.parametrize(
    ("written", "words"),
    [("lots", "such as 3G"), ("-1G", "such as 3G"), ("3", "at least"), ("900T", "Give less")],
)
def test_a_bad_size_is_explained(written, words):
    with pytest.raises(UserError, match=words):
        Budget.of(written)


def test_the_default_budget_leaves_room():
    assert Budget.of(None).size < Budget.of(None).ceiling == machine_bytes()
