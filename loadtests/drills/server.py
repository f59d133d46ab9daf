"""The private server of a drill, driven through the command line as a user would."""

import itertools
import json
import subprocess
import time
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from loadtests.drills.client import Request
from loadtests.private_project import PrivateProject
from servekit.bench.load.generator import INTERRUPTED, generate
from servekit.bench.load.payloads import make_payloads
from servekit.bench.load.plan import TIMEOUT_SECONDS, Load, Plan, Target
from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.runtime.record import HANDLER_DIR, RECORD_FILE
from servekit.server.process import Server
from servekit.tasks.classifier import TASK


class DrillServer:
    """Runs `servekit serve` in the empty folder `root`, with the settings of `source`."""

    def __init__(
        self,
        source: Project,
        archive: Path,
        images: Sequence[bytes],
        root: Path,
        flags: Sequence[str] = (),
    ) -> None:
        self.archive = Archive.read(archive.resolve())
        self.project = PrivateProject.like(source, root)
        serve = ["serve", "--allow-deploy", "--grace", "0", *flags]
        with (log := root / "serve.log").open("w") as output:
            self.serve_process = subprocess.Popen(
                self.project.command(*serve, self.archive.path),
                cwd=root,
                stdout=output,
                stderr=output,
            )
        try:
            self.torchserve = self._wait_until_ready(log)
            self.url = f"{self.torchserve.state.inference_url}/predictions/{self.archive.name}"
            self.requests = [self.request_for(image) for image in images]
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.serve_process.terminate()
        self.serve_process.wait()

    def endless_requests(self) -> Iterator[Request]:
        return itertools.cycle(self.requests)

    def measure_capacity(self, users: int, seconds: float, warm_up: float) -> float:
        """Valid replies a second in bench's closed loop, with the drill's images."""
        (images := self.project.root / "images").mkdir(exist_ok=True)
        for number, request in enumerate(self.requests):
            # bench picks files by their suffix, and the server goes by their content.
            (images / f"{number}.jpg").write_bytes(request.payload.body)
        state = self.torchserve.state
        target = Target(model=self.archive.name, urls=[state.inference_url], reply=TASK.name)
        target.images, target.certificate = images, state.certificate
        load, timeout = Load(mode="users", amount=users), TIMEOUT_SECONDS
        run = generate(
            Plan(
                targets=[target],
                load=load,
                seconds=seconds,
                warm_up=warm_up,
                timeout=timeout,
                seed=0,
            )
        )
        if run.aborted == INTERRUPTED:
            raise KeyboardInterrupt
        if run.aborted or not run.throughput:
            raise UserError(
                f"The capacity was not measured. {run.aborted or 'No reply was valid.'}"
            )
        return run.throughput

    def worker_pids(self) -> set[int]:
        workers = self.torchserve.client.describe(self.archive.name)["workers"]
        return {worker["pid"] for worker in workers if worker["status"] == "READY"}

    def restarts(self) -> int:
        return sum(each.restarts for each in self.torchserve.client.status().models)

    def served_top_k(self) -> int:
        """The number of labels in a reply, which tells the drill's versions apart."""
        reply = self.torchserve.client.predict(self.archive.name, self.requests[0].payload.body)
        return len(reply["predictions"])

    def archive_with_top_k(self, top_k: int) -> Path:
        assert self.archive.record
        options = self.archive.record.options | {"top_k": top_k}
        record = self.archive.record.model_dump(mode="json") | {"options": options}
        path = self.project.root / f"top{top_k}.mar"
        return self.archive.copy_with({RECORD_FILE: json.dumps(record)}, path).path

    def archive_with_code(self, code: str) -> Path:
        """A copy whose handler's file ends with this code."""
        file = f"{HANDLER_DIR}/__init__.py"
        changed = {file: f"{zipfile.Path(self.archive.path, file).read_text()}\n{code}\n"}
        return self.archive.copy_with(changed, self.project.root / "changed.mar").path

    def _wait_until_ready(self, log: Path) -> Server:
        """`serve` allows deploys only once every worker is up and has answered."""
        while not ((server := Server.find(self.project)) and server.state.allows_deploy):
            if self.serve_process.poll() is not None:
                raise UserError(log.read_text(errors="replace"))
            time.sleep(0.1)
        return server

    def request_for(self, image: bytes) -> Request:
        """The idle server's reply is the expected one."""
        reply = self.torchserve.client.predict(self.archive.name, image)
        if not (TASK.is_valid(reply) and reply.get("predictions")):
            raise UserError(f"The drills need a classifier, and {self.archive.name} is not one.")
        return Request(make_payloads([image], files=1)[0], (reply,))
