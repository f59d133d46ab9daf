"""Measuring one model's Profile, on a server that holds nothing else."""

import re
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from servekit.bench.analysis.breakdown import stage_ms
from servekit.bench.load.generator import generate
from servekit.bench.load.payloads import read_images
from servekit.bench.load.plan import Load, Plan, Target, counted
from servekit.common.errors import UserError
from servekit.common.memory import sizes_by_mapping
from servekit.common.polling import wait_until
from servekit.front.reports import ModelStatus
from servekit.planning.workload import Profile
from servekit.runtime.cores import available_cores
from servekit.runtime.sizing import thread_count
from servekit.server.process import Server
from servekit.supervisor.checks import read_check

RUN_SECONDS = 8.0  # of each of the three loads, unless the model is slow
_FEWEST_IMAGES, _MOST_COSTS = 20, 400
_FEWEST_IN_OPEN_LOOP = 40
_OPEN_LOAD = 0.6
_WAKES = 3


class _Use(NamedTuple):
    """One run's cost, in seconds for each request."""

    in_worker: list[float]  # a batch's time, shared among its requests
    worker_cpu: float
    front_cpu: float
    generator_cpu: float
    sizes: list[int]  # of each request's batch

    def seconds_alone(self, shared: float, parallelism: float) -> float:
        """A request's time in a batch of its own, at this run's speed."""
        # For a busy worker, the clock would also count the time given to the JVM and Locust.
        is_busy = parallelism > 0.5
        seconds = self.worker_cpu / parallelism if is_busy else statistics.mean(self.in_worker)
        return seconds / statistics.mean(1 - shared + shared / size for size in self.sizes)


class Profiler:
    def __init__(self, server: Server, target: Target, say: Callable[[str], None]) -> None:
        self._server, self._target, self._say = server, target, say
        self._settings = self._status()
        self._workers = self._settings.limit
        self._scale(0)
        self._overhead = set(server.process_ids())  # the JVM, the supervisor and the fork server

    def measure(self) -> Profile:
        self._scale(0)
        settings, asleep = self._settings, self._memory()
        record, check = self._server.model(settings.name).record, read_check(settings.folder)
        threads = thread_count(record, self._workers, available_cores()) if record else 1
        wake, reply = map(statistics.median, zip(*map(self._wake, range(_WAKES)), strict=True))
        # The first two runs send the same images, so their costs can be compared.
        count = max(min(self._target.image_count, _FEWEST_IMAGES), round(RUN_SECONDS / reply))
        lone = self._run("burst", count, connections=1)
        clients, mean = 2 * self._workers * settings.batch_size, statistics.mean(lone.in_worker)
        repeats = max(1, round(RUN_SECONDS * self._workers / (mean * count)))
        full = self._run("burst", count * repeats, connections=clients)
        awake = self._memory()
        # A batch that sleeps or waits for a GPU holds a worker for longer than it uses a core.
        parallelism = min(available_cores(), max(0.01, lone.worker_cpu / mean))
        rate = _OPEN_LOAD * min(self._workers, available_cores() / parallelism) / mean
        is_quick = rate * RUN_SECONDS >= _FEWEST_IN_OPEN_LOOP
        usual = self._run("rate", rate) if is_quick else lone
        shared = batch_share(usual.sizes, usual.in_worker) if is_quick else 0
        # A machine's speed drifts, and its slow spells decide p99. So the slower run counts.
        seconds = max(each.seconds_alone(shared, parallelism) for each in (usual, full))
        worker_bytes = max(0, awake.private - asleep.private)
        costs = lone.in_worker[-_MOST_COSTS:]
        return Profile(
            batch_size=settings.batch_size,
            batch_delay=settings.batch_delay / 1000,
            queue_size=settings.queue_size,
            workers=self._workers,
            threads=threads,
            costs=tuple(round(cost / statistics.mean(costs), 3) for cost in costs),
            request_seconds=seconds * (1 - shared),
            batch_seconds=seconds * shared,
            parallelism=parallelism,
            front_seconds=usual.front_cpu,
            generator_seconds=usual.generator_cpu,
            wake_seconds=wake,
            worker_bytes=worker_bytes // self._workers,
            weights_bytes=awake.weights,
            loading_bytes=check.peak - check.size if check else 0,
            base_bytes=awake.total - worker_bytes - awake.weights,
        )

    def _wake(self, _: int) -> tuple[float, float]:
        """The seconds that waking adds to a request, and that the same request takes later."""
        self._scale(0)
        image, client = read_images(self._target)[0], self._server.client

        def seconds_to_answer() -> float:
            began = time.monotonic()
            client.predict(self._settings.name, image)
            return time.monotonic() - began

        client.scale(self._settings.name, self._workers)
        first = seconds_to_answer()
        self._scale(self._workers)
        later = min(seconds_to_answer() for _ in range(2))  # a worker's first request is slow
        return max(0, first - later), later

    def _run(self, mode: str, amount: float, connections: int = 1) -> _Use:
        plan = Plan(
            targets=[self._target],
            load=Load.model_validate({"mode": mode, "amount": amount}),
            seconds=RUN_SECONDS,
            warm_up=0,
            timeout=self._server.client.timeout,
            seed=0,
            connections=min(connections, self._settings.queue_size),
        )
        self._say(
            f"  {plan.load}, from {counted(plan.connections, 'client')}"
            if mode == "burst"
            else f"  {plan.load}"
        )
        before, run = self._cpu_seconds(), generate(plan)
        worker_cpu, front_cpu = (b - a for a, b in zip(before, self._cpu_seconds(), strict=True))
        good = [each for each in run.samples if not each.error]
        if run.aborted or len(good) < 0.9 * len(run.samples):
            cause = run.aborted or next(f"{s.error}, {s.detail}" for s in run.samples if s.error)
            raise UserError(f"Can't profile {self._target.model} with its images: {cause}")
        sizes = [_batch_size(each.timing) for each in good]
        times = [stage_ms(each.timing)["in-worker"] / 1000 for each in good]
        return _Use(
            in_worker=[seconds / size for seconds, size in zip(times, sizes, strict=True)],
            worker_cpu=worker_cpu / len(good),
            front_cpu=front_cpu / len(good),
            generator_cpu=run.generator_ms / 1000,
            sizes=sizes,
        )

    def _cpu_seconds(self) -> tuple[float, float]:
        """Of the workers with whatever they have started, and of the rest of the server."""
        seconds = {True: 0.0, False: 0.0}
        for pid in self._server.process_ids():
            with suppress(psutil.Error):
                seconds[pid not in self._overhead] += sum(psutil.Process(pid).cpu_times()[:4])
        return seconds[True], seconds[False]

    def _memory(self) -> "_Memory":
        state = self._server.state
        return _read_memory(self._server.process_ids(), state.pid, self._settings.folder.resolve())

    def _scale(self, workers: int) -> None:
        def is_done() -> bool:
            status = self._status()
            return status.ready_workers == len(status.workers) == workers

        self._server.client.scale(self._settings.name, workers)
        if not wait_until(is_done, self._server.client.timeout):
            raise UserError(f"{self._target.model} did not reach {workers} workers in time.")

    def _status(self) -> ModelStatus:
        return self._server.client.status().defaults[self._target.model]


def batch_share(sizes: Sequence[int], seconds: Sequence[float]) -> float:
    """The share of a lone request's time that a batch takes only once. It comes from the large and
    small batches of one run, since two runs may meet the machine at different speeds."""
    if min(sum(size == min(sizes) for size in sizes), sum(size > min(sizes) for size in sizes)) < 8:
        return 0
    once, each = statistics.linear_regression([1 / size for size in sizes], seconds)
    return min(0.99, max(0, once / (once + each)))


def _batch_size(timing: str) -> int:
    found = re.search(r'batch;desc="?(\d+)', timing)
    if not (found and "in-worker" in timing):
        raise UserError(
            "The planner can't profile a model that TorchServe's own workers run. See the limits "
            "in docs/fleet.md, and leave the model out of the traffic file."
        )
    return int(found[1])


class _Memory(NamedTuple):
    total: int  # the summed PSS
    private: int  # written by one process, the JVM aside
    weights: int  # mapped from the model's folder


def _read_memory(pids: Collection[int], jvm: int, folder: Path) -> _Memory:
    total = private = weights = 0
    for pid in pids:
        for file, sizes in sizes_by_mapping(pid):
            total += sizes["Pss"]
            if file.startswith(f"{folder}/"):
                weights += sizes["Pss"]
            elif pid != jvm:
                private += sizes["Private_Dirty"]
    return _Memory(total, private, weights)
