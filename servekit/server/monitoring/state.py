"""The live state of a server and its models, as the front reports it."""

import time
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import Field

from servekit.runtime.types import Json
from servekit.server.api.served import ModelState
from servekit.server.client import Client, Refused
from servekit.server.fleet.messages import Message, PoolReport, WorkerReport

_GPU_PAUSE_SECONDS = 1


class ModelStatus(PoolReport):
    is_default: bool
    can_answer: bool
    failure: str | None = None
    target: int  # the workers that it should have now
    batch_delay: int
    queue_size: int
    quiet_seconds: float | None = None  # since its last reply; None if the front does not know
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
    def state(self) -> ModelState:
        if self.failure or not self.limit:
            return ModelState.FAILED
        if self.ready_workers:
            return ModelState.READY
        return ModelState.ASLEEP if self.can_answer and not self.target else ModelState.LOADING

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
    quiet_seconds: float | None = None
    cpu_seconds: float = 0  # of all the server's processes, since its start
    used_bytes: int = 0
    budget_bytes: int = 0
    models: list[ModelStatus]

    @property
    def defaults(self) -> dict[str, ModelStatus]:
        by_name = sorted(self.models, key=lambda each: each.name)
        return {each.name: each for each in by_name if each.is_default}

    def find(self, name: str, version: str) -> ModelStatus | None:
        return next((m for m in self.models if (m.name, m.version) == (name, version)), None)


def read_status(client: Client) -> ServerStatus:
    try:
        return ServerStatus.model_validate_json(client.front_state())
    except Refused as error:
        if error.status != 404:
            raise
    models = []
    for name in client.list_models():  # plain TorchServe, with no front
        versions = client.versions(name)
        default = (client.describe(name) if versions[1:] else versions[0])["modelVersion"]
        models += [_from_description(each, default) for each in versions]
        if any(worker["gpu"] for each in versions for worker in each["workers"]):
            # Describing runs nvidia-smi for each worker, on the thread that also serves requests.
            time.sleep(_GPU_PAUSE_SECONDS)
    return ServerStatus(models=models)


def _from_description(model: Json, default: str) -> ModelStatus:
    workers = [
        WorkerReport(
            id=each["id"],
            pid=each["pid"],
            is_loaded=each["status"] == "READY",
            is_busy=each["status"] == "READY" and _is_computing(each["pid"]),
        )
        for each in model["workers"]
    ]
    return ModelStatus(
        name=model["modelName"],
        version=model["modelVersion"],
        folder=Path(),
        batch_size=model["batchSize"],
        batch_delay=model["maxBatchDelay"],
        limit=model["minWorkers"],
        target=model["minWorkers"],
        queued=model["jobQueueStatus"]["pendingRequests"],
        queue_size=sum(model["jobQueueStatus"].values()),
        workers=workers,
        is_default=model["modelVersion"] == default,
        can_answer=any(each.is_loaded for each in workers),
    )


def _is_computing(pid: int) -> bool:
    """TorchServe's API does not say whether a worker has a batch."""
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_RUNNING)
    return False
