"""What the supervisor knows of one model version in the fleet."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from servekit.front.reports import WorkerReport
from servekit.runtime.record import Priority
from servekit.supervisor.messages import PoolUpdate

# Each step of priority gives four times the share of the cores, and of the turns at waking.
WEIGHTS: dict[Priority, float] = {"high": 4, "normal": 1, "low": 0.25}
_NICE_STEP = 9  # a step of priority then has about eight times the kernel's share of a core


def niceness(priority: Priority, highest: Priority) -> int:
    """Only root may raise a process's priority, so the models below the highest are lowered."""
    return _NICE_STEP * (list(WEIGHTS).index(priority) - list(WEIGHTS).index(highest))


@dataclass
class ModelState:
    pool: PoolUpdate
    size: int = 0  # a loaded worker's private memory, in bytes; 0 until it is measured
    peak: int = 0  # the room that a worker needs to load
    load_seconds: float = 0
    priority: Priority = "normal"
    is_auto: bool = False
    is_pinned: bool = False
    is_checked: bool = False
    is_awake: bool = False
    has_slept: bool = False
    wanted: int = 1  # for `auto`, the workers that its traffic calls for
    backlog_since: float | None = None
    retry_at: float = 0
    failure: str | None = None
    admitted: set[str] = field(default_factory=set)  # the loaded workers that were found to fit
    memory: dict[str, int] = field(default_factory=dict)  # each worker's private bytes, by its id

    @property
    def live(self) -> list[WorkerReport]:
        return [each for each in self.pool.workers if not each.is_ending]

    @property
    def follows_traffic(self) -> bool:
        return self.is_auto and not self.pool.is_scaled

    @property
    def is_quiet(self) -> bool:
        """Whether the model sleeps and wakes with one worker, which may then share a process."""
        is_single = self.follows_traffic or self.pool.limit == 1
        return is_single and self.has_slept and not self.is_pinned

    @property
    def fewest(self) -> int:
        """The workers that the model has whenever it is awake."""
        limit = self.pool.limit
        if limit == 0:  # it is being removed, and first answers what it has accepted
            return min(1, self.pool.queued)
        return 1 if self.follows_traffic else limit

    @property
    def target(self) -> int:
        if not self.is_awake:
            return 0
        if self.follows_traffic and self.pool.limit:
            return min(self.wanted, self.pool.limit)
        return self.fewest

    @property
    def is_idle(self) -> bool:
        """Whether the model has loaded, and has nothing to do."""
        is_working = any(each.is_busy or not each.is_loaded for each in self.live)
        return not (is_working or self.pool.queued or self.pool.is_awaited)

    @property
    def is_swollen(self) -> bool:
        """Whether the model holds much more than it would just after a wake."""
        return sum(self.memory.values()) > 1.25 * self.peak * self.fewest

    def held_by(self, worker: WorkerReport) -> int:
        """The memory to set aside for a worker, including what a loading worker will take."""
        measured = self.memory.get(worker.id, 0)
        is_killed = worker.is_ending and not worker.is_shared  # a thread finishes its load first
        return measured if worker.is_loaded or is_killed else max(measured, self.peak)


def shares_of_processes(models: Sequence[ModelState]) -> dict[str, float]:
    """Each worker's share of its process's memory, by the worker's id. The workers in a shared
    process count by their models' sizes. One that is loading counts for next to nothing."""
    weights = [(w, 1 + m.size * w.is_loaded) for m in models for w in m.pool.workers]
    totals = Counter[int]()
    for worker, weight in weights:
        totals[worker.pid] += weight
    return {worker.id: weight / totals[worker.pid] for worker, weight in weights}
