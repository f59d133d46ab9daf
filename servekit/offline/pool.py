"""A pool of worker processes that run an archive with no server. A crash fails only one batch."""

import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from multiprocessing import Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple, Protocol, Self

from servekit.common.answering import Answer, Item, ModelCrashed, answer_in_turns
from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.hardware import this_machine
from servekit.common.loaded_archive import count_gpus, own_record
from servekit.common.project import Project
from servekit.common.scratch import scratch
from servekit.common.stores import environment_for_handlers
from servekit.runtime.errors import EngineUnavailable, RequestError, attempt
from servekit.runtime.handlers.options import parse_options
from servekit.runtime.pipeline import Pipeline
from servekit.runtime.record import Record
from servekit.runtime.sizing import thread_count, worker_count

_LOAD_SECONDS = 3600


class Load(NamedTuple):
    """The pool's first message to a worker."""

    folder: Path  # the unpacked archive
    workers: int  # in the whole pool, which decides each worker's thread count
    gpu: int | None


class Loaded(NamedTuple):
    """A worker's reply to Load, once its model has answered the example."""

    reads_documents: bool
    has_independent_pages: bool


class LoadFailed(NamedTuple):
    """A worker's reply to Load, just before it exits."""

    reason: str


class Work(Protocol):
    def run(self, pipeline: Pipeline) -> Iterator[list[Answer] | None]:
        """Runs in a worker's process. Yields None for progress, and last the answers."""


class _Batch(NamedTuple):
    items: Sequence[Item]

    def run(self, pipeline: Pipeline) -> Iterator[list[Answer] | None]:
        for replies in answer_in_turns(pipeline, self.items):
            if any(isinstance(reply.error, EngineUnavailable) for reply in replies or ()):
                sys.exit(1)  # the pool sees a crash, and the batch is retried
            yield None if replies is None else list(map(Answer.of, replies))


class _OptionCheck(NamedTuple):
    options: Mapping[str, object]

    def run(self, pipeline: Pipeline) -> Iterator[list[Answer]]:
        values = pipeline.record.options | dict(self.options)
        outcome = attempt(parse_options, pipeline.handler.Options, values)
        yield [Answer.failure(outcome)] if isinstance(outcome, RequestError) else []


class _Worker:
    def __init__(self, load: Load, process_group: int) -> None:
        self.load = load
        self._loaded: Loaded | None = None
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", "servekit.offline.pool_worker", str(theirs.fileno())],
                env={"OMP_NUM_THREADS": "1"} | environment_for_handlers(Project()),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                process_group=process_group,  # which also leaves Ctrl-C to the parent
            )
            self._connection.send(load)

    def wait_until_loaded(self) -> Loaded:
        if self._loaded:
            return self._loaded
        outcome: Loaded | LoadFailed = LoadFailed(f"It was not ready in {_LOAD_SECONDS} s.")
        try:
            if self._connection.poll(_LOAD_SECONDS):
                outcome = self._connection.recv()
        except (EOFError, OSError):
            outcome = LoadFailed(f"Its process ended with status {self._process.wait()}.")
        if isinstance(outcome, LoadFailed):
            self.kill()
            raise UserError(f"The model failed to load. {outcome.reason}")
        self._loaded = outcome
        return outcome

    def answer(self, work: Work, seconds: float) -> list[Answer]:
        reply: list[Answer] | OSError | None = None
        problem = f"The model gave no answer in {seconds:g} s. Raise its responseTimeout."
        try:
            self._connection.send(work)
            while reply is None and self._connection.poll(seconds):
                reply = self._connection.recv()
        except (EOFError, OSError):
            problem = "The model's process died while it worked on this input."
        if isinstance(reply, OSError):  # a file could not be saved, which is not the input's fault
            raise reply
        if reply is None:
            self.kill()
            raise ModelCrashed(problem)
        return reply

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class Pool:
    """Threads may share a pool. Each call waits for an idle worker, and restarts it if it died."""

    def __init__(self, archive: Archive, workers: int | None = None) -> None:
        self.record = own_record(archive)
        machine = this_machine()
        gpus = count_gpus(self.record) if machine.gpus else 0  # counting them imports torch
        self.size = workers or default_size(self.record, machine.cores, gpus)
        self._stack, temp = ExitStack(), Path(tempfile.gettempdir())
        self.folder, self._group = self._stack.enter_context(scratch(temp, "servekit-pool-"))
        self._all: set[_Worker] = set()
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        self._lock, self._is_closed = threading.Lock(), False
        try:
            archive.extract(self.folder)
            devices = [n % gpus if gpus else None for n in range(self.size)]
            for worker in [self._start(Load(self.folder, self.size, gpu)) for gpu in devices]:
                self.reads_documents, self.has_independent_pages = worker.wait_until_loaded()
                self._idle.put(worker)
        except BaseException:
            self.close()
            raise

    def answer(self, items: Sequence[Item]) -> list[Answer]:
        """Answer one batch. Raises ModelCrashed if the worker dies or hangs."""
        return self.run(_Batch(items), timeouts=len(items))

    def check_options(self, options: Mapping[str, object]) -> None:
        """Raise one error for a wrong option, before it can fail every input."""
        for error in self.run(_OptionCheck(options)):
            raise UserError(json.loads(error.json)["message"])

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for worker in list(self._all):
                worker.kill()
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, work: Work, timeouts: int = 1) -> list[Answer]:
        """Give a worker this many of the model's response timeouts for some work."""
        worker = self._idle.get()
        try:
            if not worker.is_alive():
                self._all.discard(worker)
                worker = self._start(worker.load)
            worker.wait_until_loaded()
            return worker.answer(work, timeouts * self.record.response_timeout)
        finally:
            self._idle.put(worker)

    def _start(self, load: Load) -> _Worker:
        with self._lock:
            if self._is_closed:
                raise UserError("The model is closed.")
            self._all.add(worker := _Worker(load, self._group))
            return worker


def default_size(record: Record, cores: int, gpus: int) -> int:
    """Enough workers to fill the cores. The archive's `workers` applies only to a server."""
    threads = thread_count(record, workers=cores, cores=cores)
    automatic = record.model_copy(update={"workers": "auto"})
    return worker_count(automatic, max(1, cores // threads), gpus)
