"""Starts each way to send an upload through ten models, and measures its uploads a second."""

import asyncio
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import aiohttp
import httpx

from loadtests.pipelines.models import COUNT
from loadtests.pipelines.workflow import write_workflow
from loadtests.rivals import rival, stock_command
from loadtests.study.environments import python_with
from servekit.common.errors import UserError
from servekit.common.memory import in_session
from servekit.common.project import Project
from servekit.runtime.cores import available_cores
from servekit.server.private import free_ports, private_settings

_USERS_A_CORE = 4  # a full batch for each worker
_WARM_UP_SECONDS = 1.0
_TIMEOUT = aiohttp.ClientTimeout(30)


@dataclass
class Route:
    """An upload goes to all the `urls` at once, whose replies must hold every model's result."""

    urls: list[str]
    session: int | None = None  # a rival's, which is suspended between its runs
    is_triton: bool = False

    def uploads_a_second(self, files: Sequence[bytes], seconds: float) -> float:
        self.send(signal.SIGCONT)
        try:
            return asyncio.run(self._closed_loop(cycle(files), seconds))
        except TimeoutError:
            raise UserError(f"{self.urls[0]} gave no reply in {_TIMEOUT.total} s.") from None
        finally:
            self.send(signal.SIGSTOP)

    def send(self, number: int) -> None:
        for pid in in_session(self.session) if self.session else ():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    async def _closed_loop(self, files: Iterator[bytes], seconds: float) -> float:
        begin = time.monotonic() + _WARM_UP_SECONDS
        end, answered = begin + seconds, 0.0
        # This header makes the body one raw tensor, to Triton.
        headers = {"Inference-Header-Content-Length": "0"} if self.is_triton else {}

        async def post(http: aiohttp.ClientSession, url: str, file: bytes) -> bytes:
            async with http.post(url, data=file, headers=headers) as reply:
                return await reply.read()

        async def user(http: aiohttp.ClientSession) -> None:
            nonlocal answered
            while (sent := time.monotonic()) < end:
                file = next(files)
                replies = b"".join(await asyncio.gather(*(post(http, u, file) for u in self.urls)))
                if replies.count(b'"predictions"') != COUNT:
                    raise UserError(f"{self.urls[0]} gave a wrong reply: {replies[:300]!r}")
                # Replies come in waves, so an upload counts by its share of time in the run.
                now = time.monotonic()
                answered += max(0, min(now, end) - max(sent, begin)) / (now - sent)

        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT) as http:
            await asyncio.gather(*(user(http) for _ in range(_USERS_A_CORE * available_cores())))
        return answered / seconds


@contextmanager
def triton(members: Sequence[Path], project: Project, scratch: Path) -> Iterator[Route]:
    python = python_with(["nvidia-pytriton==0.7.0"], project.state / "triton")
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}/v2/models/all"
    command = [str(python), "-m", "loadtests.pipelines.with_triton", str(port), f"{scratch}/triton"]
    with rival([*command, *members], scratch, f"{url}/ready") as session:
        yield Route([f"{url}/infer"], session, is_triton=True)


@contextmanager
def workflow(members: Sequence[Path], project: Project, scratch: Path) -> Iterator[Route]:
    (store := scratch / "store").mkdir()
    write_workflow(members, store)
    settings = private_settings(project)
    settings.properties |= {"load_models": "", "workflow_store": str(store)}
    settings.properties |= {"default_workers_per_model": "1", "allowed_urls": "file://.*"}
    url = settings.url("inference")
    with rival(stock_command(settings, scratch, store), scratch, f"{url}/ping") as session:
        registering = f"{settings.url('management')}/workflows?url=all.war"
        if not (reply := httpx.post(registering, timeout=300, trust_env=False)).is_success:
            raise UserError(f"TorchServe refused the workflow: {reply.text}")
        yield Route([f"{url}/wfpredict/all"], session)
