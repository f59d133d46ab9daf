"""The planner's inputs: each model's measured costs and its traffic, and the kind of machine."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pydantic import BaseModel

from servekit.bench.load.plan import TIMEOUT_SECONDS
from servekit.runtime.record import Priority
from servekit.supervisor.policy import ROOMY

_BUSY_CORES = 0.1  # from this load on, an `auto` model's extra workers rarely end


class Profile(BaseModel, frozen=True):
    """What a model costs on this machine. Times are in seconds, and sizes in bytes."""

    format: Literal[1] = 1
    batch_size: int
    batch_delay: float
    queue_size: int
    workers: int  # for `auto`, the most
    threads: int
    costs: tuple[float, ...]  # each image's time, over the mean
    request_seconds: float  # a batch takes this for each of its requests,
    batch_seconds: float  # and this once
    parallelism: float  # the cores that a batch keeps busy
    front_seconds: float  # the JVM's and the supervisor's CPU time for a request
    generator_seconds: float  # Locust's
    wake_seconds: float
    worker_bytes: int
    weights_bytes: int  # that all of a model's workers share
    loading_bytes: int  # that a worker needs only while it loads
    base_bytes: int  # the rest of the server
    other_load: float = 0  # the share of the cores that other processes used meanwhile

    @property
    def cpu_seconds(self) -> float:
        """The CPU time of a request in a batch of its own."""
        return self.front_seconds + self.parallelism * (self.request_seconds + self.batch_seconds)

    @property
    def least_cpu_seconds(self) -> float:
        """The CPU time of a request in a full batch."""
        return self.front_seconds + self.parallelism * self.seconds_in_full_batch

    @property
    def seconds_in_full_batch(self) -> float:
        return self.request_seconds + self.batch_seconds / self.batch_size

    def slowed(self, factor: float) -> "Profile":
        times = ("request_seconds", "batch_seconds", "front_seconds", "wake_seconds")
        return self.model_copy(update={name: factor * getattr(self, name) for name in times})


class Machine(NamedTuple):
    cores: int
    budget: int  # the server's --memory, in bytes
    base_bytes: int  # what the server holds with every model asleep

    @property
    def room(self) -> float:
        """The memory that models can hold before the server puts one to sleep."""
        return ROOMY * self.budget - self.base_bytes


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    rate: float
    p99_ms: float | None
    profile: Profile
    priority: Priority = "normal"
    is_auto: bool = True
    is_pinned: bool = False

    @property
    def limit_seconds(self) -> float:
        """With no target, a model only has to keep up with its traffic."""
        if self.p99_ms:
            return self.p99_ms / 1000
        return max(TIMEOUT_SECONDS, 10 * self.profile.request_seconds * max(self.profile.costs))

    @property
    def fewest_workers(self) -> int:
        return 1 if self.is_auto else self.profile.workers

    def most_workers(self, machine: Machine) -> int:
        return machine.cores if self.is_auto else self.profile.workers

    def peak_rate(self, machine: Machine) -> float:
        """The rate at which either its workers or the cores are always busy."""
        by_workers = self.most_workers(machine) / self.profile.seconds_in_full_batch
        return min(by_workers, machine.cores / self.profile.least_cpu_seconds)

    def awake_bytes(self, rate: float, machine: Machine) -> int:
        """The memory that it holds while awake, at this rate."""
        busy = rate * self.profile.request_seconds
        wanted = 1 if busy < _BUSY_CORES else 2 + int(4 * busy)
        workers = max(self.fewest_workers, min(wanted, self.most_workers(machine)))
        return self.profile.weights_bytes + workers * self.profile.worker_bytes

    def slowed(self, factor: float) -> "Model":
        return replace(self, profile=self.profile.slowed(factor))


Rates = dict[Model, float]  # one machine's requests a second, by model


def scaled(rates: Rates, factor: float) -> Rates:
    return {model: factor * rate for model, rate in rates.items()}


def slowed(rates: Rates, factor: float) -> Rates:
    return {model.slowed(factor): rate for model, rate in rates.items()}
