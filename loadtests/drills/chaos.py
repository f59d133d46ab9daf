"""Drills that do everything at once: kills, deploys, pipelining and clients that leave."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from loadtests.copies import copy_as, requests_for
from loadtests.drills.client import NO_REPLY, WRONG_ANSWER, Request
from loadtests.drills.report import DrillReport
from loadtests.drills.server import DrillServer
from servekit.common.archive import Archive
from servekit.server.config.tls import client_context

GOOD, LEFT = "good", "left before the reply"
_EXTRA_REPLY = "a reply too many"
# A request is rerun once, so it fails if two kills in a row hit it. So does a model's load.
_BAD_LUCK = {"WorkerCrashed", "ModelUnavailable"}
_CONNECTIONS = 12
_LEAVING_SHARE = 0.1
_LONGEST_PIPELINE = 6
_TIMEOUT_SECONDS = 100


class Pace(NamedTuple):
    """The mean seconds between two kills, and between two deploys."""

    kills: float = 3
    deploys: float = 10


def mixed(server: DrillServer, count: int, pace: Pace) -> DrillReport:
    archives = [server.archive_with_top_k(top_k) for top_k in (1, 2)]
    return _run(server, [server.requests], archives, count, pace)


def write_fleet(archive: Path, root: Path, count: int) -> list[Path]:
    original = Archive.read(archive)
    return [copy_as(original, f"copy{number}", root / "copies") for number in range(count)]


def copies_on(server: DrillServer) -> list[str]:
    return [name for name in server.torchserve.state.models if name != server.archive.name]


def fleet(server: DrillServer, count: int, pace: Pace) -> DrillReport:
    """The server must hold the models of `write_fleet`, in too little memory for all of them."""
    names = copies_on(server)
    changed = server.project.root / "changed"
    archives = [copy_as(server.archive, name, changed, priority="high") for name in names[:2]]
    archives += [server.torchserve.model(name).path for name in names[:2]]
    report = _run(server, [requests_for(n, server.requests) for n in names], archives, count, pace)
    wakes = sum(each.wakes for each in server.torchserve.client.status().models)
    report.note(f"{len(names)} models woke {wakes:,} times")
    report.require(wakes > 0, "no model woke, so the budget was too large")
    return report


def _run(
    server: DrillServer,
    by_model: Sequence[Sequence[Request]],
    archives: Sequence[Path],
    count: int,
    pace: Pace,
) -> DrillReport:
    report, done, rng = DrillReport(), Event(), random.Random(0)

    def kill(_: int) -> bool:
        models = server.torchserve.client.status().models
        workers = [worker for model in models for worker in model.workers if worker.pid > 0]
        with suppress(psutil.NoSuchProcess, IndexError):
            psutil.Process(rng.choice([w for w in workers if w.is_busy] or workers).pid).kill()
            return True
        return False

    def deploy(number: int) -> bool:
        result = server.project.run("deploy", archives[number % len(archives)])
        # A kill may hit the new version as it loads. The old one must then go on serving.
        is_safe = result.returncode == 0 or "still serving" in result.stderr
        report.require(is_safe, f"a deploy failed: {result.stderr}")
        return result.returncode == 0

    with ThreadPoolExecutor() as pool:
        kills = pool.submit(_repeat, kill, pace.kills, done)
        deploys = pool.submit(_repeat, deploy, pace.deploys, done)
        try:
            began = time.monotonic()
            outcomes = asyncio.run(_Clients(server, by_model, count).run())
            seconds = time.monotonic() - began
        finally:
            done.set()
    counts = ", ".join(f"{number:,} {outcome}" for outcome, number in outcomes.most_common())
    report.note(f"{count:,} requests in {seconds:.0f} s: {counts}")
    report.note(f"meanwhile {kills.result()} kills and {deploys.result()} deploys")
    report.require(outcomes.total() == count, "the replies do not add up to the requests")
    report.require(outcomes.keys() <= {GOOD, LEFT, *_BAD_LUCK}, "a reply was lost or wrong")
    report.require(sum(outcomes[each] for each in _BAD_LUCK) <= count / 100, "over 1% failed")
    report.require(kills.result(), "no worker was killed")
    return report


def _repeat(action: Callable[[int], bool], mean_seconds: float, done: Event) -> int:
    """Returns how often the action succeeded."""
    rng, results = random.Random(1), list[bool]()
    while not done.wait(mean_seconds * rng.uniform(0.5, 1.5)):
        results.append(action(len(results)))
    return sum(results)


@dataclass
class _Sent:
    request: Request
    top_k: int  # with the image and the model, this tells its reply from its neighbours'

    def outcome(self, status: int, body: bytes) -> str:
        if status != 200:
            return str(json.loads(body)["type"])
        is_own = len(json.loads(body)["predictions"]) == self.top_k
        return GOOD if is_own and not self.request.find_error(status, body) else WRONG_ANSWER


class _Clients:
    """Writes HTTP by hand, since no client library pipelines."""

    def __init__(
        self, server: DrillServer, by_model: Sequence[Sequence[Request]], count: int
    ) -> None:
        state = server.torchserve.state
        self._url, self._name = urlsplit(state.inference_url), server.archive.name
        self._tls = client_context(state.certificate) if state.certificate else None
        self._by_model, self._rng = by_model, random.Random(2)
        self._numbers = iter(range(count))
        self._outcomes = Counter[str]()

    async def run(self) -> Counter[str]:
        await asyncio.gather(*(self._client() for _ in range(_CONNECTIONS)))
        return self._outcomes

    async def _client(self) -> None:
        while pipeline := list(self._draw()):
            reader, writer = await asyncio.open_connection(
                self._url.hostname, self._url.port, ssl=self._tls
            )
            for sent, number in pipeline:
                writer.write(self._encode(sent, number, is_last=number == pipeline[-1][1]))
            if self._rng.random() < _LEAVING_SHARE:
                await asyncio.sleep(self._rng.uniform(0, 0.05))
                self._outcomes[LEFT] += len(pipeline)
            else:
                await self._read_replies(reader, [sent for sent, _ in pipeline])
            writer.transport.abort()

    def _draw(self) -> Iterator[tuple[_Sent, int]]:
        weights = [1 / rank for rank in range(1, len(self._by_model) + 1)]
        length = self._rng.randint(1, _LONGEST_PIPELINE)
        for _, number in zip(range(length), self._numbers, strict=False):
            (requests,) = self._rng.choices(self._by_model, weights)
            yield _Sent(self._rng.choice(requests), top_k=1 + number % 3), number

    def _encode(self, sent: _Sent, number: int, is_last: bool) -> bytes:
        # Each body differs, so that one in quarantine takes no other request with it.
        body = sent.request.payload.body + str(number).encode()
        return (
            f"POST /predictions/{sent.request.model or self._name}?top_k={sent.top_k} HTTP/1.1\r\n"
            f"Connection: {'close' if is_last else 'keep-alive'}\r\n"
            f"Content-Length: {len(body)}\r\n\r\n"
        ).encode() + body

    async def _read_replies(self, reader: asyncio.StreamReader, pipeline: list[_Sent]) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                while pipeline:
                    head = (await reader.readuntil(b"\r\n\r\n")).lower()
                    length = int(head.partition(b"content-length:")[2].split()[0])
                    body = await reader.readexactly(length)
                    self._outcomes[pipeline.pop(0).outcome(int(head.split()[1]), body)] += 1
                if await reader.read():
                    self._outcomes[_EXTRA_REPLY] += 1
        except (OSError, EOFError):
            self._outcomes[NO_REPLY] += max(1, len(pipeline))
