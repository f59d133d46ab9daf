"""Simulating one machine. java/Simulation.java runs the events with the front's own scheduler,
and asks here for the decisions of the supervisor's own policy."""

import json
import math
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from servekit.common.errors import UserError
from servekit.front.build import SOURCES, compiled_jar
from servekit.front.reports import Message, WorkerReport
from servekit.planning.workload import Machine, Model, Rates, scaled
from servekit.runtime.types import Json
from servekit.server.launch import find_java, installed_jar
from servekit.supervisor.budget import Budget
from servekit.supervisor.messages import PoolUpdate
from servekit.supervisor.model_state import WEIGHTS, ModelState, niceness
from servekit.supervisor.policy import BACKLOG_SECONDS, ScalingPass

_REQUESTS, _QUICK_REQUESTS = 20_000, 3000  # in one simulation
_SHORTEST, _LONGEST = 60, 20_000  # seconds
_MAX_PASSES = 1000  # of the policy, which takes most of the time
RAREST = 1e-4  # requests a second
_NICE_RATIO = 1.25  # the kernel's weight falls by this for each nice level
MOST_HEADROOM = 100.0


class Outcome(NamedTuple):
    p99: dict[Model, float]  # in seconds; infinite if 1% of the requests are refused
    busy_cores: float
    wake_rate: float

    @property
    def missed(self) -> list[Model]:
        return [model for model, seconds in self.p99.items() if seconds > model.limit_seconds]


class _SimulatedPool(Message):
    id: int
    queued: int
    waiting_since: float | None = None
    backlog_since: float | None = None
    last_used: float
    workers: list[WorkerReport]


class _StateUpdate(Message):
    now: float
    has_free_core: bool
    models: list[_SimulatedPool]


class Simulator:
    def __init__(self, machine: Machine, commands: IO[bytes], reports: IO[bytes]) -> None:
        self.machine, self._commands, self._reports = machine, commands, reports
        self.on_run: Callable[[], None] = lambda: None

    def run(self, rates: Rates, with_generator: bool = False, is_quick: bool = False) -> Outcome:
        """`with_generator` adds Locust's CPU time, to compare with a load test on one machine."""
        machine, models = self.machine, list(rates)
        self.on_run()
        if crowded_out := _crowded_out(models, machine):
            return Outcome({m: math.inf if m in crowded_out else 0 for m in models}, 0, 0)
        is_roomy = sum(m.awake_bytes(rate, machine) for m, rate in rates.items()) <= machine.room
        awake = set(models) if is_roomy else _awake_at_first(rates, machine)
        highest = max((each.priority for each in models), key=WEIGHTS.__getitem__)
        requests = _QUICK_REQUESTS if is_quick else _REQUESTS
        seconds = min(max(requests / max(sum(rates.values()), RAREST), _SHORTEST), _LONGEST)
        specs = [
            _spec(model, machine, with_generator)
            | {
                "rate": max(rate, RAREST),
                "workers": model.fewest_workers if model in awake else 0,
                "kernelWeight": _NICE_RATIO ** -niceness(model.priority, highest),
            }
            for model, rate in rates.items()
        ]
        scenario = {"cores": machine.cores, "seed": 0, "warmUp": 10, "seconds": seconds}
        scenario |= {"maxPasses": _MAX_PASSES, "backlogSeconds": BACKLOG_SECONDS}
        self._send(scenario | {"isRoomy": is_roomy, "models": specs})
        policy = _Policy(models, machine, is_roomy)
        while (line := self._reports.readline()).startswith(b"update "):
            self._send(
                policy.decide(_StateUpdate.model_validate_json(line.removeprefix(b"update ")))
            )
        if not line.startswith(b"outcome "):
            raise UserError(f"The simulator failed: {line.decode(errors='replace')}")
        outcome = json.loads(line.removeprefix(b"outcome "))
        p99 = dict(zip(models, outcome["p99"], strict=True))
        return Outcome(p99, outcome["busyCores"], outcome["wakeRate"])

    def headroom(self, rates: Rates, with_generator: bool = False, at_least: float = 0) -> float:
        """The factor by which all rates can grow before a model misses its target."""
        load = sum(rate * m.profile.least_cpu_seconds for m, rate in rates.items())
        ceilings = [m.peak_rate(self.machine) / rate for m, rate in rates.items() if rate]
        high = min(MOST_HEADROOM, self.machine.cores / max(load, 1e-9), *ceilings)

        def passes(factor: float) -> bool:
            return not self.run(scaled(rates, factor), with_generator).missed

        return highest_passing(passes, min(at_least, high) or high / 64, high)

    def _send(self, message: Json) -> None:
        self._commands.write(json.dumps(message).encode() + b"\n")
        self._commands.flush()


def milliseconds(seconds: float) -> float | None:
    return round(1000 * seconds, 1) if math.isfinite(seconds) else None


def highest_passing(
    passes: Callable[[float], bool], low: float, high: float, precision: float = 1.02
) -> float:
    """Bisect on a log scale, taking `low` to pass."""
    while high > precision * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if passes(middle) else (low, middle)
    return low


@contextmanager
def simulating(machine: Machine) -> Iterator[Simulator]:
    java, torchserve = find_java(), installed_jar()  # for its JSON library
    sources = sorted(Path(__file__).with_name("java").glob("*.java"))
    sources += [SOURCES / "pools" / name for name in ("Scheduler.java", "Clock.java")]
    with tempfile.NamedTemporaryFile(suffix=".jar") as jar:
        Path(jar.name).write_bytes(compiled_jar(java, torchserve, sources, {}))
        path = os.pathsep.join([jar.name, str(torchserve)])
        command = [java, "-XX:+UseSerialGC", "-cp", path, "servekit.planning.Simulation"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            assert process.stdin and process.stdout
            try:
                yield Simulator(machine, process.stdin, process.stdout)
            finally:
                process.kill()


def _spec(model: Model, machine: Machine, with_generator: bool) -> Json:
    """The fields of Scenario.Spec that the other models do not affect."""
    profile = model.profile
    return {
        "batchSize": profile.batch_size,
        "batchDelay": profile.batch_delay,
        "queueSize": profile.queue_size,
        "limit": model.most_workers(machine),
        "threads": profile.threads,
        "weight": WEIGHTS[model.priority],
        "isPinned": model.is_pinned,
        "frontSeconds": profile.front_seconds + with_generator * profile.generator_seconds,
        "wakeSeconds": profile.wake_seconds,
        "parallelism": min(profile.parallelism, machine.cores),
        "requestSeconds": profile.request_seconds,
        "batchSeconds": profile.batch_seconds,
        "costs": profile.costs,
    }


def _crowded_out(models: list[Model], machine: Machine) -> set[Model]:
    """The models that the pinned ones leave no memory for. A quiet one might get no request in a
    simulation, and so would not show that it can't load."""
    needs = {each: each.awake_bytes(0, machine) for each in models}
    left = machine.room - sum(need for each, need in needs.items() if each.is_pinned)
    return {each for each, need in needs.items() if left < (0 if each.is_pinned else need)}


def _awake_at_first(rates: Rates, machine: Machine) -> set[Model]:
    """The pinned models, and the busiest others that fit."""
    awake, held = set(), 0
    for model in sorted(rates, key=lambda each: (not each.is_pinned, -rates[each])):
        held += model.awake_bytes(rates[model], machine)
        if model.is_pinned or held <= machine.room:
            awake.add(model)
    return awake


class _Policy:
    """Stands in for the supervisor, with profiles in place of its measurements."""

    def __init__(self, models: list[Model], machine: Machine, is_roomy: bool) -> None:
        self._models, self._machine, self._is_roomy = models, machine, is_roomy
        self._budget = Budget(size=machine.budget, ceiling=machine.budget)
        self._states: dict[int, ModelState] = {}
        self._active: dict[int, ModelState] = {}

    def decide(self, update: _StateUpdate) -> Json:
        if self._is_roomy:
            self._active.clear()
        for pool in update.models:
            state = self._apply_update(pool)
            if pool.workers or pool.queued or state.is_awake:
                self._active[pool.id] = state
            else:
                self._active.pop(pool.id, None)
        states, machine = list(self._active.values()), self._machine
        scaling = ScalingPass(states, self._budget, machine.base_bytes, machine.cores, update.now)
        decisions = scaling.decide(update.has_free_core)
        return {"start": decisions.start, "retire": decisions.retire, "evicted": decisions.evicted}

    def _apply_update(self, pool: _SimulatedPool) -> ModelState:
        if pool.id not in self._states:
            self._states[pool.id] = self._add_model(pool)
        state, profile = self._states[pool.id], self._models[pool.id].profile
        known = state.pool
        known.queued, known.waiting_since = pool.queued, pool.waiting_since
        known.last_used, known.workers = pool.last_used, pool.workers
        state.backlog_since = pool.backlog_since
        state.memory = {each.id: profile.worker_bytes for each in pool.workers}
        if pool.workers:
            state.memory[pool.workers[0].id] += profile.weights_bytes
        return state

    def _add_model(self, pool: _SimulatedPool) -> ModelState:
        model = self._models[pool.id]
        profile = model.profile
        first = PoolUpdate(
            id=str(pool.id),
            name=model.name,
            version="",
            folder=Path(),
            batch_size=profile.batch_size,
            limit=model.most_workers(self._machine),
            queued=0,
            workers=[],
        )
        return ModelState(
            first,
            size=profile.worker_bytes + profile.weights_bytes // model.fewest_workers,
            peak=profile.worker_bytes + profile.weights_bytes + profile.loading_bytes,
            load_seconds=profile.wake_seconds,
            priority=model.priority,
            is_auto=model.is_auto,
            is_pinned=model.is_pinned,
            is_checked=True,
            is_awake=bool(pool.workers),
        )
