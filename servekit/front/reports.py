"""What the front reports of its models and their workers. supervisor/Reports.java writes it."""

from enum import StrEnum
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel


class Availability(StrEnum):
    READY = "ready"
    ASLEEP = "asleep"
    LOADING = "loading"
    FAILED = "failed"


class Message(BaseModel):
    """Keys are spelt as in Java. Times are seconds on the monotonic clock."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class WorkerReport(Message):
    id: str
    pid: int  # -1 until it is forked
    bytes: int = 0
    is_loaded: bool
    is_busy: bool = False
    is_ending: bool = False
    is_shared: bool = False  # it is a thread, in a process that other models' workers may share
    started: float = 0
    last_used: float = 0

    @property
    def is_ready(self) -> bool:
        return self.is_loaded and not self.is_ending


class PoolReport(Message):
    """One model version's queue and workers."""

    name: str
    version: str
    folder: Path
    batch_size: int
    limit: int  # TorchServe's minWorkers: the number of workers, or for `auto` the most
    queued: int
    failed_loads: int = 0  # in a row
    load_error: str = ""
    workers: list[WorkerReport]


class ModelStatus(PoolReport):
    is_default: bool
    is_registered: bool = True  # else it is answering its last requests
    can_answer: bool
    failure: str | None = None
    target: int  # the workers that it should have now
    batch_delay: int
    queue_size: int
    quiet_seconds: float  # since its last reply
    restarts: int = 0
    wakes: int = 0
    refusals: dict[str, int] = Field(default_factory=dict)
    rate: float = 0  # answers a second, over the last minute
    p50: float | None = None  # in seconds, over the last 1,000 answers
    p99: float | None = None

    @property
    def ready_workers(self) -> int:
        return sum(each.is_ready for each in self.workers)

    @property
    def state(self) -> Availability:
        if self.failure or not self.limit:
            return Availability.FAILED
        if self.ready_workers:
            return Availability.READY
        return Availability.ASLEEP if self.can_answer and not self.target else Availability.LOADING

    @property
    def is_settled(self) -> bool:
        """Whether it can answer, and has all the workers that it should have."""
        return self.can_answer and self.ready_workers >= self.target

    @property
    def is_overloaded(self) -> bool:
        return self.queued > self.queue_size / 2

    @property
    def has_work(self) -> bool:
        is_running = any(each.is_busy for each in self.workers)
        return bool(self.queued) or is_running or self.quiet_seconds == 0


class ServerStatus(Message):
    is_stopping: bool = False
    quiet_seconds: float
    cpu_seconds: float = 0  # of all the server's processes, since its start
    used_bytes: int = 0
    budget_bytes: int = 0
    models: list[ModelStatus]

    @property
    def defaults(self) -> dict[str, ModelStatus]:
        by_name = sorted(self.models, key=lambda each: each.name)
        return {each.name: each for each in by_name if each.is_default}

    def find(self, name: str, version: str) -> ModelStatus | None:
        registered = (each for each in self.models if each.is_registered)
        return next((m for m in registered if (m.name, m.version) == (name, version)), None)
