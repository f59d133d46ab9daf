"""A running server: starting its processes, sending it bursts, suspending it and stopping it."""

import json
import os
import subprocess
import sysconfig
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import httpx
import psutil

from loadtests.study.artifacts import ROOT
from loadtests.study.catalog import ServerSpec
from loadtests.study.label_check import TIMEOUT_SECONDS, ServerFailed
from loadtests.study.processes import OWNER_VARIABLE, clear, processes_under
from loadtests.study.servers.config import CONFIG_VARIABLE, HOST, Config
from loadtests.study.servers.model import LOADED_PREFIX
from loadtests.study.servers.simulation import SIMULATED
from servekit.bench.analysis.runs import Run, Sample
from servekit.bench.load.generator import INTERRUPTED, generate
from servekit.bench.load.plan import MAX_ERROR_RATE, Load, Plan, Target
from servekit.common.errors import UserError
from servekit.common.memory import memory_mib
from servekit.common.project import Project
from servekit.runtime.types import Json
from servekit.server.private import free_ports
from servekit.tasks.classifier import TASK
from servekit.tuning.server_pool import CandidateFailed, ServerPool
from servekit.tuning.space import Candidate
from servekit.tuning.tuned_model import TunedModel

LOG_FILE = "server.log"
_ENGINE_SECONDS = 2.0
_POLL_SECONDS = 0.1


@dataclass
class ServerInstance(ABC):
    spec: ServerSpec
    setting: Candidate
    config: Config
    folder: Path  # this instance's scratch folder, which has its log
    python: Path
    target: Target | None = field(default=None, init=False)
    read_back: Json | None = field(default=None, init=False)  # the settings that it reports
    is_warm: bool = field(default=False, init=False)

    @abstractmethod
    def start(self, images: Path) -> None:
        """Returns once every copy of the model has loaded. Call `stop` even if this fails."""

    def burst(self, images: int, connections: int, seed: int) -> Run:
        assert self.target
        # A last file on its own would go as a raw body, which the FastAPI designs don't take.
        if images % self.target.files_per_request == 1:
            images += 1
        run = generate(
            Plan(
                targets=[self.target],
                load=Load(mode="burst", amount=images),
                seconds=0,
                warm_up=0,
                timeout=TIMEOUT_SECONDS,
                seed=seed,
                connections=connections,
            )
        )
        if run.aborted == INTERRUPTED:
            raise KeyboardInterrupt
        failed = [sample for sample in run.samples if sample.error]
        if run.aborted or len(failed) > MAX_ERROR_RATE * len(run.samples):
            example = f": {failed[0].error} {failed[0].detail}" if failed else "."
            raise ServerFailed(f"{len(failed)} of {len(run.samples)} requests failed{example}")
        return run

    def memory_mib(self) -> float:
        return memory_mib(process.pid for process in processes_under(self.folder))

    def suspend(self) -> None:
        """Some servers poll while they are idle, which would take cores from the measured one."""
        for process in processes_under(self.folder):
            with suppress(psutil.NoSuchProcess):
                process.suspend()

    def resume(self) -> None:
        for process in processes_under(self.folder):
            with suppress(psutil.NoSuchProcess):
                process.resume()

    def stop(self) -> None:
        clear(self.folder)

    def _environment(self) -> dict[str, str]:
        return {
            CONFIG_VARIABLE: json.dumps(asdict(self.config)),
            OWNER_VARIABLE: str(self.folder),
            "OMP_NUM_THREADS": "1",  # a model's process sets its own count
        }


@dataclass
class TorchServeInstance(ServerInstance):
    project: Project
    archive: Path

    def start(self, images: Path) -> None:
        model = TunedModel.find(self.project, str(self.archive))
        pool = ServerPool(self.project, model, self.folder, images, self._environment())
        try:
            served = pool.serve(self.setting, TIMEOUT_SECONDS)
        except (CandidateFailed, UserError) as failure:
            raise ServerFailed(str(failure)) from None
        self.target = served.target.model_copy(update={"reply": TASK.name})
        self.read_back = served.settings
        engines = str(served.settings.get("engines", SIMULATED))
        if self.config.engine == "simulated" and SIMULATED not in engines:
            raise ServerFailed(f"The server runs {engines}, and not the {SIMULATED}.")


class ScriptInstance(ServerInstance):
    """A server that is a module of servers/."""

    def start(self, images: Path) -> None:
        count = self.setting.workers if self.spec.port_per_worker else 1
        self.config = replace(self.config, ports=tuple(free_ports(count)))
        self._wait_until_loaded([self._spawn()])
        self.target = Target(
            model=self.config.model,
            urls=[f"http://{HOST}:{port}" for port in self.config.ports],
            protocol=self.spec.protocol,
            reply=TASK.name,
            images=images,
            image_count=len(list(images.iterdir())),
            files_per_request=self.setting.batch_size if self.spec.client_batches else 1,
        )

    def _spawn(self, piped: bool = False) -> "subprocess.Popen[str]":
        # Triton's Python backend links against libpython.
        libraries = [sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH")]
        variables = {
            "PYTHONPATH": str(ROOT),
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
            "TMPDIR": self.config.scratch,
            "NO_PROXY": "*",
            "no_proxy": "*",
        }
        with (self.folder / LOG_FILE).open("a") as log:
            return subprocess.Popen(
                [self.python, "-m", f"loadtests.study.servers.{self.spec.module}"],
                cwd=self.folder,
                env=os.environ | variables | self._environment(),
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else log,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def _wait_until_loaded(self, processes: "list[subprocess.Popen[str]]") -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self._is_ready():
            has_ended = any(process.poll() is not None for process in processes)
            if has_ended or time.monotonic() > deadline:
                lines = (self.folder / LOG_FILE).read_text(errors="replace").strip().splitlines()
                reason = lines[-1] if lines else "its log is empty."
                raise ServerFailed(f"The server did not start: {reason}")
            time.sleep(_POLL_SECONDS)

    def _is_ready(self) -> bool:
        if len(list(self.folder.glob(f"{LOADED_PREFIX}*"))) != self.spec.model_copies(self.setting):
            return False
        # Triton listens before it has its model.
        is_triton = self.spec.protocol == "triton"
        path = f"/v2/models/{self.config.model}/ready" if is_triton else "/"
        try:
            urls = [f"http://{HOST}:{port}{path}" for port in self.config.ports]
            return all(httpx.get(url, trust_env=False).is_success or not is_triton for url in urls)
        except httpx.TransportError:
            return False


class EngineInstance(ScriptInstance):
    """The engine with no server: one process for each worker, driven through its pipes."""

    def start(self, images: Path) -> None:
        self._engines = [self._spawn(piped=True) for _ in range(self.setting.workers)]
        self._wait_until_loaded(self._engines)

    def burst(self, images: int, connections: int, seed: int) -> Run:
        """Runs for a fixed time, so that no core is idle at the end, and scales to `images`."""
        rate = 0.0
        try:
            for engine in self._engines:
                print(_ENGINE_SECONDS, file=engine.stdin, flush=True)
            for engine in self._engines:
                assert engine.stdout
                done, seconds = engine.stdout.readline().split()
                rate += int(done) / float(seconds)
        except (OSError, ValueError):
            raise ServerFailed("One of the engine's processes ended.") from None
        sample = Sample(self.config.model, 0, 0, images / rate, images)
        return Run(Load(mode="burst", amount=images), [sample], sample.end)
