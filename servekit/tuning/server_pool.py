"""Private servers, one for each candidate, so that a crash or a leak affects no other."""

import math
import shutil
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Self

import httpx

from servekit.bench.analysis.runs import Run
from servekit.bench.load import targets
from servekit.bench.load.generator import INTERRUPTED, generate
from servekit.bench.load.plan import MAX_ERROR_RATE, TIMEOUT_SECONDS, Load, Plan, Target
from servekit.bench.load.replies import ReplyKind
from servekit.common.errors import UserError
from servekit.common.memory import available_mib, memory_mib
from servekit.common.project import Project
from servekit.runtime.types import Json
from servekit.server.private import private_settings, remove_private, start_private
from servekit.server.process import Server
from servekit.tuning.space import Candidate
from servekit.tuning.state import Trial
from servekit.tuning.tuned_model import TunedModel

# More than any trial sends at once, so that a full queue never affects a score.
_QUEUE_SIZE = 100_000
_MEMORY_MARGIN = 1.5


class CandidateFailed(Exception):
    """A candidate's server failed. The search skips that candidate."""

    def __init__(self, candidate: Candidate, reason: str, **trial_fields: Any) -> None:
        super().__init__(reason)
        self.trial = Trial(candidate=candidate, round=0, failure=reason, **trial_fields)


@dataclass
class CandidateServer:
    server: Server
    target: Target
    settings: Json  # as the server reports them
    worker_pids: set[int]
    is_warm: bool = False


@dataclass
class ServerPool:
    """Starts a server for each candidate, in a subfolder of `folder`, and sends load to it."""

    project: Project
    tuned: TunedModel
    folder: Path
    images: Path | None
    environment: Mapping[str, str] = field(default_factory=dict)
    expect: ReplyKind | None = None

    def __post_init__(self) -> None:
        self._served: dict[Candidate, CandidateServer] = {}
        self._worker_mib = {False: 0.0, True: 0.0}  # by whether the engine is shared
        self.start_seconds: dict[Candidate, float] = {}
        self._traffic: Target | None = None  # the images and reply check, the same for all

    def __enter__(self) -> Self:
        self._stop_all()  # a killed tuner may have left servers running
        return self

    def __exit__(self, *_: object) -> None:
        while True:
            with suppress(KeyboardInterrupt):  # a second Ctrl-C must leave no server behind
                return self._stop_all()

    def is_serving(self, candidate: Candidate) -> bool:
        return candidate in self._served

    def keep(self, candidates: Collection[Candidate]) -> None:
        for candidate in set(self._served) - set(candidates):
            self.drop(candidate)

    def drop(self, candidate: Candidate) -> None:
        if served := self._served.pop(candidate, None):
            remove_private(served.server.project)

    def serve(self, candidate: Candidate, start_timeout: float) -> CandidateServer:
        """Start the candidate's server if needed. Idle servers stay up while memory allows."""
        if candidate in self._served and not _is_healthy(self._served[candidate]):
            self.drop(candidate)  # dying while idle does not count against a candidate
        if candidate not in self._served:
            began = time.monotonic()
            needed = self._worker_mib[candidate.shared_engine] * candidate.workers
            if _MEMORY_MARGIN * needed > available_mib():
                self.keep([])
            if needed > (free := available_mib()):
                reason = f"Not started: it needs about {needed:,.0f} MiB, and {free:,.0f} are free."
                raise CandidateFailed(candidate, reason, too_large=True)
            try:
                self._served[candidate] = self._start(candidate, start_timeout)
            except CandidateFailed:
                if not (self._served and self.tuned.hardware.gpus):
                    raise
                self.keep([])  # idle servers may hold the GPU's memory, which is not measured
                self._served[candidate] = self._start(candidate, start_timeout)
            self.start_seconds[candidate] = time.monotonic() - began
        return self._served[candidate]

    def run(
        self,
        candidate: Candidate,
        load: Load,
        seconds: float,
        warm_up: float,
        seed: int,
        max_timeout: float = math.inf,
    ) -> Run:
        served = self._served[candidate]
        timeout = max(TIMEOUT_SECONDS, min(self.tuned.response_timeout, max_timeout))
        plan = Plan(
            targets=[served.target],
            load=load,
            seconds=seconds,
            warm_up=warm_up,
            timeout=timeout,
            seed=seed,
        )
        run, served.is_warm = generate(plan), True
        if run.aborted == INTERRUPTED:
            raise KeyboardInterrupt
        if problem := _problem(served, run):
            raise CandidateFailed(candidate, problem)
        return run

    def memory_mib(self, candidate: Candidate) -> float:
        served = self._served[candidate]
        own = [memory_mib([pid], shared=False) for pid in served.worker_pids]
        self._worker_mib[candidate.shared_engine] = min(own)
        return memory_mib(served.server.process_ids())

    def _start(self, candidate: Candidate, timeout: float) -> CandidateServer:
        project = Project(Path(mkdtemp(prefix="server-", dir=self.folder)))
        archive = self.tuned.repack(candidate, _QUEUE_SIZE, project.root / "candidate.mar")
        settings = private_settings(self.project)
        settings.environment |= self.environment
        if archive.record is None:
            settings.environment["OMP_NUM_THREADS"] = str(candidate.threads)
        try:
            server = start_private(project, [archive], settings, timeout)
            state = server.state
            address = {"urls": [state.inference_url], "management_url": state.management_url}
            target = Target(model=archive.name, urls=[]).model_copy(update=address)
            live_settings = _check_settings(server, target, candidate)
            pids = _worker_pids(server, archive.name)
        except UserError as error:
            remove_private(project)
            raise CandidateFailed(candidate, str(error)) from None
        self._traffic = self._traffic or self._choose_traffic(target, server)
        target = self._traffic.model_copy(update=address)
        return CandidateServer(server, target, live_settings, pids)

    def _choose_traffic(self, target: Target, server: Server) -> Target:
        target = targets.prepare(target, self.images, server.client.timeout, self.expect, server)
        if target.images and not self.images:  # the archive's example is deleted with this server
            target.images = Path(shutil.copyfile(target.images, self.folder / "example"))
        return target

    def _stop_all(self) -> None:
        for root in self.folder.glob("server-*"):
            remove_private(Project(root))


def _check_settings(server: Server, target: Target, candidate: Candidate) -> Json:
    """Return the server's live settings, after checking that they are the candidate's."""
    live = targets.read_settings(target)
    if live is None:
        raise UserError("The server did not report its settings.")
    wanted = {"workers": candidate.workers, "batchSize": candidate.batch_size}
    if "threads" in live:  # only servekit's workers report these
        description = server.client.describe(target.model, ask_worker=True)
        live["sharedEngine"] = _has_shared_engine(description["customizedMetadata"])
        wanted |= {"threads": candidate.threads, "sharedEngine": candidate.shared_engine}
    if candidate.delay_ms:
        wanted["maxBatchDelay"] = candidate.delay_ms
    for key, value in wanted.items():
        if live[key] != value:
            raise UserError(f"The server runs the model with {key} {live[key]}, not {value}.")
    return live


def _has_shared_engine(metadata: Json) -> bool:
    if "shared_engine" in metadata:
        return bool(metadata["shared_engine"])
    # An archive of format 1 says so only at the end of each network's description.
    return any(text.endswith(", shared") for text in metadata["running"].values())


def _problem(served: CandidateServer, run: Run) -> str | None:
    if not _is_healthy(served):
        return "A worker or the JVM crashed, or was killed, under load."
    if run.aborted:
        return "The server stopped answering under load."
    failed = [sample for sample in run.samples if sample.error]
    # A 4xx is caused by the image, and would be the same for every candidate.
    own = [sample for sample in failed if not httpx.codes.is_client_error(sample.status)]
    if failed and (len(own) > MAX_ERROR_RATE * len(run.samples) or len(failed) == len(run.samples)):
        first = (own or failed)[0]
        return f"{len(failed)} of {len(run.samples)} requests failed: {first.error} {first.detail}"
    return None


def _is_healthy(served: CandidateServer) -> bool:
    try:
        pids = _worker_pids(served.server, served.target.model)
    except UserError:
        return False
    return pids == served.worker_pids and pids <= set(served.server.process_ids())


def _worker_pids(server: Server, model: str) -> set[int]:
    workers = server.client.describe(model)["workers"]
    return {worker["pid"] for worker in workers if worker["status"] == "READY"}
