"""Answers each update from the front with a line of decisions. No request waits for this process,
unless its model is asleep. The front starts the process, and again if it dies."""

import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from servekit.common.digests import digest_path
from servekit.common.memory import MIB
from servekit.front.reports import WorkerReport
from servekit.runtime.record import RECORD_FILE, Priority, Record, parse_record
from servekit.runtime.sizing import thread_count
from servekit.supervisor.checks import Check, installation, read_check, save_check
from servekit.supervisor.messages import (
    SETUP_FILE,
    Decisions,
    PoolUpdate,
    Reservation,
    ScalingCommands,
    Setup,
    StateUpdate,
)
from servekit.supervisor.meter import Meter, freed_since_peak
from servekit.supervisor.model_state import WEIGHTS, ModelState, niceness, shares_of_processes
from servekit.supervisor.policy import ScalingPass, back_off
from servekit.supervisor.restorer import Restorer


@dataclass
class _Entry:
    model: ModelState
    record: Record | None
    check: Check | None
    commanded: tuple[object, ...] | None = None  # the state that its last commands came from
    loaded: set[str] = field(default_factory=set)  # the workers whose load has been noted


class Supervisor:
    def __init__(self, setup: Setup, meter: Meter) -> None:
        self._setup, self._meter = setup, meter
        self._entries: dict[str, _Entry] = {}
        self._active: dict[str, _Entry] = {}  # all but those that sleep undisturbed
        self._niceness: dict[tuple[int, bool], int] = {}
        self._highest: Priority = "low"
        self._restorer = Restorer()
        self._reservations: dict[str, Reservation] = {}
        self._resting: dict[str, int] = {}  # each worker's bytes, when it last had no reservation
        self._resting_base = 0

    def answer(self, update: StateUpdate) -> Decisions:
        now = time.monotonic()
        for each in update.models:
            self._apply_update(each, now)
        waiting = {each.model for each in update.reservations} & self._entries.keys()
        self._active |= {key: self._entries[key] for key in waiting if key}
        models = [each.model for each in self._active.values()]
        for model in models:
            model.has_slept |= not model.is_awake
        workers = {w.id: w.pid for m in models for w in m.pool.workers if w.pid > 0}
        shares = shares_of_processes(models)
        self._measure(update, workers, shares, now)
        base = self._meter.total - sum(sum(each.memory.values()) for each in models)
        self._restorer.watch([each.model for each in self._entries.values()], models, now)
        scaling = ScalingPass(
            models,
            self._setup.budget,
            base,
            self._setup.cores,
            now,
            self._follow_reservations(update, models),
            self._passing_bytes(update, base),
        )
        decisions = scaling.decide(update.has_free_core)
        for key, entry in list(self._active.items()):
            model = entry.model
            facts = model.target, model.failure, model.is_checked, model.is_quiet, model.pool.limit
            if facts != entry.commanded:
                decisions.commands[key], entry.commanded = self._commands(entry), facts
            if not (model.is_awake or model.failure or model.pool.workers or model.pool.queued):
                del self._active[key]
        self._set_niceness(models)
        decisions.worker_bytes = {
            key: int(self._meter.of(pid).proportional * shares[key]) for key, pid in workers.items()
        }
        decisions.used_bytes, decisions.budget_bytes = self._meter.total, self._setup.budget.size
        return decisions

    def _follow_reservations(
        self, update: StateUpdate, models: list[ModelState]
    ) -> list[Reservation]:
        """Carry over what earlier passes found, and note how much of each grant is in use. In a
        shared process the growth may be another model's, so the whole grant stays set aside."""
        sizes = {w.id: m.memory[w.id] for m in models for w in m.pool.workers if not w.is_shared}
        running = {each.worker for each in update.reservations}
        self._resting = {
            worker: self._resting.get(worker, size) if worker in running else size
            for worker, size in sizes.items()
        }
        for each in update.reservations:
            each.due_since = self._reservations.get(each.id, each).due_since
            if each.worker in sizes:
                each.taken = max(0, sizes[each.worker] - self._resting[each.worker])
        self._reservations = {each.id: each for each in update.reservations}
        return update.reservations

    def _passing_bytes(self, update: StateUpdate, base: int) -> int:
        """The part of the base that is uploads, replies and PDF renderers."""
        if not (self._resting_base and (update.reservations or update.passing_bytes)):
            self._resting_base = base
        return max(0, base - self._resting_base)

    def _apply_update(self, pool: PoolUpdate, now: float) -> None:
        if pool.is_removed:
            self._entries.pop(pool.id, None)
            self._active.pop(pool.id, None)
            return
        if pool.id not in self._entries:
            entry = self._entries[pool.id] = self._add_model(pool)
            self._highest = max(self._highest, entry.model.priority, key=WEIGHTS.__getitem__)
        entry = self._entries[pool.id]
        model, before = entry.model, entry.model.pool
        if pool.failed_loads > before.failed_loads:
            model.retry_at = now + back_off(pool.failed_loads)
        model.pool = pool
        if pool.is_managed:
            self._active[pool.id] = entry

    def _add_model(self, pool: PoolUpdate) -> _Entry:
        record = None
        with suppress(OSError, ValueError):  # its worker explains a damaged record
            record = parse_record((pool.folder / RECORD_FILE).read_bytes())
        check, setup = read_check(pool.folder), self._setup
        is_new = not pool.was_checked
        is_fixed = setup.all_fixed or pool.name in setup.fixed
        model = ModelState(
            pool,
            size=check.size if check else 0,
            peak=check.peak if check else _guess_peak(pool.folder),
            priority=record.priority if record else "normal",
            is_auto=bool(record and record.workers == "auto" and not is_fixed),
            is_pinned=bool(record and record.sleep == "never"),
            is_awake=bool(pool.workers) or (is_new and (setup.loads_all or not pool.is_at_start)),
            wanted=max(1, len(pool.workers)),
        )
        # A model that is loaded at the start anyway is checked afresh.
        model.is_checked = bool(check) and (bool(pool.workers) or not model.is_awake)
        return _Entry(model, record, check)

    def _measure(
        self, update: StateUpdate, workers: dict[str, int], shares: dict[str, float], now: float
    ) -> None:
        active = [w.pid for each in update.models for w in each.workers if w.pid > 0]
        active += [workers[each.worker] for each in update.reservations if each.worker in workers]
        # A shared process also shrinks when one of its workers ends.
        active += [
            w.pid for e in self._active.values() for w in e.model.pool.workers if w.is_shared
        ]
        self._meter.update(workers.values(), [*active, os.getppid()], now)  # the last is the JVM
        for entry in self._active.values():
            model = entry.model
            for worker in model.pool.workers:
                if worker.is_loaded and worker.id not in entry.loaded:
                    self._note_load(entry, worker, now)
            model.memory = {
                w.id: int(self._meter.of(w.pid).private * shares[w.id]) for w in model.pool.workers
            }
            entry.loaded &= model.memory.keys()
            if not model.is_checked:  # a load that outgrows the budget is ended at once
                model.size = max([model.size, *model.memory.values()])

    def _note_load(self, entry: _Entry, worker: WorkerReport, now: float) -> None:
        model = entry.model
        entry.loaded.add(worker.id)
        was_started_earlier = model.is_checked and entry.commanded is None  # by another supervisor
        if not was_started_earlier:
            model.load_seconds = now - worker.started
        if worker.is_shared:  # the size that its check measured stands
            return
        self._meter.read(worker.pid, now)
        size = self._meter.of(worker.pid).private
        if was_started_earlier or (model.is_checked and not size):  # a dead worker has no size
            return
        model.size, model.peak = size, size + freed_since_peak(worker.pid)
        if not model.is_checked:
            model.is_checked = True
            may_share = (model.pool.description or {}).get("may_share_process")
            entry.check = Check(
                installation=installation(),
                description=model.pool.description,
                runtime=digest_path(model.pool.folder / "servekit") if may_share else None,
                size=model.size,
                peak=model.peak,
            )
            save_check(model.pool.folder, entry.check)

    def _commands(self, entry: _Entry) -> ScalingCommands:
        model, record = entry.model, entry.record
        environment = {"SERVEKIT_ENGINE_CACHE": ".engine-cache"}
        if model.is_checked:
            environment["SERVEKIT_SKIP_WARM_UP"] = "1"
        limit = max(1, model.pool.limit)
        runtime = entry.check.runtime if entry.check and model.is_checked else None
        return ScalingCommands(
            target=model.target,
            failure=model.failure,
            is_checked=model.is_checked,
            weight=WEIGHTS[model.priority],
            threads=thread_count(record, limit, self._setup.cores) if record else 1,
            # Priority sets the nice level of a whole process.
            group=f"{runtime[:16]}-{model.priority}" if runtime and model.is_quiet else None,
            environment=environment,
        )

    def _set_niceness(self, models: list[ModelState]) -> None:
        wanted = {
            (worker.pid, worker.is_loaded): steps
            for model in models
            if (steps := niceness(model.priority, self._highest))
            for worker in model.live
            if worker.pid > 0
        }
        for (pid, _), steps in wanted.items() - self._niceness.items():
            with suppress(OSError):  # it has ended
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    os.setpriority(os.PRIO_PROCESS, int(thread.name), os.nice(0) + steps)
        self._niceness = wanted


def _guess_peak(folder: Path) -> int:
    """Guess high for a model that has never loaded: it may import torch, and copy its weights."""
    files = (each for each in folder.rglob("*") if each.is_file() and each.name[0] != ".")
    return 350 * MIB + 3 * sum(each.stat().st_size for each in files)


def main() -> None:
    setup = Setup.model_validate_json(Path(sys.argv[1], SETUP_FILE).read_bytes())
    supervisor = Supervisor(setup, Meter(os.getsid(0)))
    for line in sys.stdin.buffer:
        decisions = supervisor.answer(StateUpdate.model_validate_json(line))
        sys.stdout.buffer.write(decisions.model_dump_json(by_alias=True).encode() + b"\n")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
