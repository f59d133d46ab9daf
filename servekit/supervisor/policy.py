"""Decides which workers to start and to end. It reads no clock and no process, so it is easy to
test and to simulate."""

import math
from collections.abc import Iterator, Sequence

from servekit.common.memory import MIB
from servekit.front.reports import WorkerReport
from servekit.supervisor.budget import FULL, Budget
from servekit.supervisor.messages import Decisions, Reservation
from servekit.supervisor.model_state import WEIGHTS, ModelState

ROOMY = 0.88  # idle models sleep down to this, so that a wake need not wait for an eviction
_ROOMY_IN_A_WAKE = 0.91  # replaces ROOMY while a model wakes
_WAKE_SECONDS = 0.2  # from a worker's start, by which its first request is usually answered
BACKLOG_SECONDS = 0.25  # of unbroken backlog, after which a model's workers double
_SPARE_SECONDS = 10.0  # after which an idle extra worker is given back
_RECENT_SECONDS = 1.0
_TURN_SECONDS = 2.0  # that a busy model stays awake at least, while others wait for its room
_STUCK_SECONDS = 5.0  # after which a request is refused, if nothing that runs will free its room
_FAILED_LOADS = 2  # one may be bad luck, such as a kill
_LONGEST_BACK_OFF = 15.0


def back_off(failed_loads: int) -> float:
    return min(_LONGEST_BACK_OFF, 0.25 * 2.0 ** min(failed_loads - 1, 10))


class ScalingPass:
    """One round of decisions. `base` is the memory that no worker's end would free, and
    `passing` is the part of it that will go with the requests now in the server."""

    def __init__(
        self,
        models: Sequence[ModelState],
        budget: Budget,
        base: int,
        cores: int,
        now: float,
        reservations: Sequence[Reservation] = (),
        passing: int = 0,
    ) -> None:
        self._models, self._budget, self._base = models, budget, base - passing
        self._granted = [each for each in reservations if each.granted]
        self._waiting = [each for each in reservations if not each.granted]
        self._cores, self._now = cores, now
        self._used = base + sum(m.held_by(w) for m in models for w in m.pool.workers)
        self._used += sum(max(0, each.granted - each.taken) for each in self._granted)
        self._leaving = sum(m.held_by(w) for m in models for w in m.pool.workers if w.is_ending)
        self._loads = [w.started for m in models for w in m.live if not w.is_loaded]
        self._pinned = [each for each in models if each.is_pinned]
        self._busy_weight = sum(
            WEIGHTS[m.priority] for m in models if any(w.is_busy for w in m.pool.workers)
        )
        self._decisions = Decisions()

    def decide(self, has_free_core: bool) -> Decisions:
        for model in self._models:
            self._wake_or_fail(model)
            self._follow_traffic(model, has_free_core)
            # Loading and idle workers go first, and the newest of those.
            order = sorted(model.live, key=lambda w: (w.is_loaded, w.is_busy, -w.started))
            for worker in order[: max(0, len(order) - model.target)]:
                self._retire(model, worker)
        short = [m for m in self._models if len(m.live) < m.target and m.retry_at <= self._now]
        if any(self._is_overdue(each) for each in self._waiting):
            short = [m for m in short if any(each.model == m.pool.id for each in self._granted)]
        is_stalled = False
        for model in sorted(short, key=self._urgency, reverse=True):
            if not self._start_workers(model):
                is_stalled = bool(model.pool.queued)
                break  # or smaller models would keep taking the room that this one waits for
        if self._waiting:
            self._decide_reservations(may_grant=not is_stalled)
        self._trim()
        return self._decisions

    def _decide_reservations(self, may_grant: bool) -> None:
        """Grant what fits, oldest first, and make room for the oldest that does not."""
        by_id, has_made_room = {each.pool.id: each for each in self._models}, False
        for each in self._waiting:
            model = by_id.get(each.model or "")
            if each.needed > (room := self._most_room(model)):
                self._decisions.too_large[each.id] = (
                    f"The request needs {each.needed // MIB:,} MiB of memory, and the server can "
                    f"give it at most {max(0, room) // MIB:,} of its {self._budget.size // MIB:,} "
                    "MiB. Send a smaller file, or raise --memory."
                )
                continue
            own = sum(other.model == each.model for other in self._granted) if model else 0
            workers = len(model.live) if model else 1
            waking = model.peak * model.fewest if model and not model.live else 0
            free = int(FULL * self._budget.size) - self._used - waking
            # One more than the model can run makes a backlog, to which its workers then double.
            if may_grant and each.needed <= free and own <= workers:
                each.granted = each.wanted if each.wanted <= free else each.needed
                self._decisions.granted[each.id] = each.granted
                self._granted.append(each)
                self._used += each.granted + waking
                continue
            if has_made_room or own >= max(1, workers):
                continue
            if each.needed <= room - sum(other.granted for other in self._granted):
                has_made_room = True
                self._make_room_for(each, model, each.needed - free)
            else:
                each.due_since = None
            # Smaller requests may pass this one, but not for ever.
            older = sum(other.granted for other in self._granted if other.since <= each.since)
            if self._now - each.since > _TURN_SECONDS and each.needed <= room - older:
                may_grant = False

    def _most_room(self, model: ModelState | None) -> int:
        """What a request to this model could have, with every other model asleep that may sleep."""
        staying = [m for m in self._pinned if m is not model and not m.failure]
        staying += [model] if model else []
        held = self._base + sum(each.size * each.fewest for each in staying)
        return int(FULL * self._budget.size) - held

    def _make_room_for(self, waiting: Reservation, model: ModelState | None, lacking: int) -> None:
        waiting.due_since = waiting.due_since or self._now
        victims = self._evictable(model, may_be_busy=True)
        while self._leaving < lacking and (victim := next(victims, None)):
            self._evict(*victim)
        if self._leaving >= lacking or self._leaving or self._loads or self._granted:
            return
        if model and model.live and model.is_idle and model.is_swollen:
            self._evict(model, model.live)  # a fresh worker is smaller
        elif self._now - waiting.due_since > _STUCK_SECONDS:
            self._decisions.no_room[waiting.id] = (
                f"The request needs {waiting.needed // MIB:,} MiB of memory, which other requests "
                "are holding. Retry, or raise --memory."
            )

    def _is_overdue(self, waiting: Reservation) -> bool:
        """Whether wakes have been taking the room that was made for a request."""
        return waiting.due_since is not None and self._now - waiting.due_since > _TURN_SECONDS

    def _wake_or_fail(self, model: ModelState) -> None:
        """Wake a model that is asked for, and say why one can't answer."""
        pool = model.pool
        has_ready = any(each.is_ready for each in model.live)
        # Once a model is serving, a swollen JVM is no reason to refuse it.
        is_serving = any(each.is_ready and each.id in model.admitted for each in model.live)
        model.failure = None if is_serving else self._why_too_large(model)
        if model.failure:
            model.is_awake = False
            return
        model.admitted = {each.id for each in model.live if each.is_ready}
        if pool.failed_loads >= _FAILED_LOADS and not has_ready:
            model.failure = (
                f"Model {pool.name} can't load: {pool.load_error.rstrip('.')}. The server keeps "
                "trying. See `servekit logs`."
            )
        is_needed = model.is_pinned or not model.is_checked or pool.failed_loads
        if not model.is_awake and (is_needed or pool.queued or pool.is_awaited):
            model.is_awake, model.wanted = True, 1
            if pool.queued:
                self._decisions.woken.append(pool.id)

    def _why_too_large(self, model: ModelState) -> str | None:
        pinned = sum(m.size * m.fewest for m in self._pinned if m is not model and not m.failure)
        need, room = model.size * model.fewest, self._budget.ceiling - self._base - pinned
        if not need or need <= room:
            return None
        workers = f" for its {model.fewest} workers" if model.fewest > 1 else ""
        others = " and the models with `sleep: never`" if pinned else ""
        fewer = ", or give it fewer workers" if model.fewest > 1 else ""
        return (
            f"Model {model.pool.name} can't fit in memory: it needs {need // MIB:,} MiB{workers}, "
            f"and the server{others} leave{'' if pinned else 's'} {max(0, room) // MIB:,} of "
            f"{self._budget.ceiling // MIB:,} MiB. Raise --memory{fewer}."
        )

    def _follow_traffic(self, model: ModelState, has_free_core: bool) -> None:
        live = model.live
        if not (model.follows_traffic and live):
            return
        # Another worker helps only if it would get a core: a free one, or one of the model's share.
        is_owed = len(live) * self._busy_weight < self._cores * WEIGHTS[model.priority]
        has_backlog = model.pool.queued and all(each.is_busy for each in live)
        if not (has_backlog and (has_free_core or is_owed)):
            model.backlog_since = None
        elif model.backlog_since is None:
            model.backlog_since = self._now
        elif self._now - model.backlog_since >= BACKLOG_SECONDS:
            model.wanted, model.backlog_since = min(2 * len(live), model.pool.limit), None
        spare = sum(self._idle_for(each) > _SPARE_SECONDS for each in live)
        if spare or (model.is_idle and len(live) < model.wanted):
            model.wanted = max(1, len(live) - spare)

    def _urgency(self, model: ModelState) -> tuple[bool, bool, float]:
        since = model.pool.waiting_since
        waited = 0 if since is None else self._now - since
        is_short = len(model.live) < model.fewest
        return is_short and since is not None, is_short, (0.1 + waited) * WEIGHTS[model.priority]

    def _start_workers(self, model: ModelState) -> bool:
        """Start a model's missing workers. Returns False if one that it needs must wait."""
        for count in range(len(model.live), model.target):
            is_extra = count >= model.fewest
            is_asked_for = bool(model.pool.queued) and count == 0
            # A request does not wait for loads that are slow.
            since = self._now - _RECENT_SECONDS if is_asked_for else 0
            if sum(started >= since for started in self._loads) >= self._cores + is_asked_for:
                return is_extra
            if not self._make_room(model, is_extra):
                return is_extra
            self._decisions.start.append(model.pool.id)
            self._loads.append(self._now)
            self._used += model.peak
        return True

    def _make_room(self, model: ModelState, is_extra: bool) -> bool:
        """End other workers until one more of `model` fits. Returns whether it fits already."""
        limit = FULL * self._budget.size - model.peak
        if self._used <= limit:
            return True
        victims = self._evictable(model, may_be_busy=not is_extra)
        while self._used - self._leaving > limit and (victim := next(victims, None)):
            self._evict(*victim)
        # With nothing more to free, only a load can show whether the model fits.
        others = (m for m in self._models if m is not model and not m.is_pinned)
        is_alone = not (self._loads or self._leaving or any(m.pool.workers for m in others))
        is_reserved = any(each.worker or not each.model for each in self._granted)
        return is_alone and not (is_extra or is_reserved)

    def _trim(self) -> None:
        """Free the memory that workers and the JVM have grown into."""
        size = self._budget.size
        awake = [each for each in self._models if each.live]
        # Ending a worker takes CPU time, so if it can, it waits until a wake has been answered.
        is_waking = bool(self._loads) or any(
            self._now - each.live[0].started < _WAKE_SECONDS for each in awake
        )
        if self._used - self._leaving <= (_ROOMY_IN_A_WAKE if is_waking else ROOMY) * size:
            return
        latest = max(awake, key=lambda each: each.pool.last_used, default=None)
        is_over = self._used - self._leaving > self._budget.ceiling
        for model, workers in self._evictable(None if is_over else latest, may_be_busy=is_over):
            if self._used - self._leaving <= ROOMY * size:
                return
            is_stale = all(self._idle_for(each) > _RECENT_SECONDS for each in workers)
            if is_stale or self._used - self._leaving > FULL * size:
                self._evict(model, workers)

    def _evictable(
        self, spared: ModelState | None, may_be_busy: bool
    ) -> Iterator[tuple[ModelState, list[WorkerReport]]]:
        """Yield workers to end, those whose loss costs least first."""
        granted = {each.model for each in self._granted}
        others = [
            m for m in self._models if m is not spared and m.live and m.pool.id not in granted
        ]
        others.sort(key=lambda each: each.pool.last_used)
        for model in others:
            for worker in model.live[model.fewest :]:
                if self._idle_for(worker) > _RECENT_SECONDS:
                    yield model, [worker]
        unpinned = [each for each in others if not each.is_pinned]
        yield from ((each, each.live) for each in unpinned if each.live and each.is_idle)
        if not may_be_busy:
            return
        for model in others:
            yield from ((model, [worker]) for worker in model.live[model.fewest :])
        had_turn = [each for each in unpinned if each.live and self._turns_had(each) > 1]
        had_turn.sort(key=self._turns_had, reverse=True)
        yield from ((each, each.live) for each in had_turn)

    def _turns_had(self, model: ModelState) -> float:
        if not all(each.is_loaded for each in model.live):
            return 0
        turn = max(_TURN_SECONDS, 4 * model.load_seconds) * math.sqrt(WEIGHTS[model.priority])
        return (self._now - model.live[0].started) / turn

    def _evict(self, model: ModelState, workers: list[WorkerReport]) -> None:
        for worker in workers:
            self._retire(model, worker)
        model.wanted = max(1, len(model.live))
        if not model.live:
            model.is_awake = False
            self._decisions.evicted.append(model.pool.id)

    def _retire(self, model: ModelState, worker: WorkerReport) -> None:
        self._leaving += model.held_by(worker)
        worker.is_ending = True
        self._decisions.retire.append(worker.id)

    def _idle_for(self, worker: WorkerReport) -> float:
        return self._now - worker.last_used if worker.is_loaded and not worker.is_busy else 0
