"""Sends requests that each have an expected reply of their own, and returns bench's samples.

The arrivals, payloads, samples and statistics are bench's. Its Locust driver can't do the sending:
it checks only a reply's shape, runs for a time set in advance, and copies each body for each
connection, which would take about 30 GB in the largest wave of uploads.
"""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import takewhile
from threading import Event
from typing import Any, NamedTuple

import aiohttp

from servekit.bench.analysis.runs import Sample
from servekit.bench.load.payloads import Payload
from servekit.bench.load.plan import arrivals
from servekit.bench.load.replies import find_problem
from servekit.tasks.classifier import TASK

# Values of Sample.error.
WRONG_ANSWER, NO_REPLY, OVERLOADED = "wrong answer", "no reply", "HTTP 503"

_MAX_BACKGROUND_SECONDS = 1800
_TIMEOUT_SECONDS = 100  # less than responseTimeout, which would turn a hang into an HTTP error
_CHUNK_BYTES = 2**18


class Request(NamedTuple):
    payload: Payload
    results: tuple[Any, ...] = ()  # the expected result for each file
    status: int = 200  # the expected HTTP status
    model: str = ""  # if the URL names none

    def with_body(self, body: bytes) -> "Request":
        return self._replace(payload=self.payload._replace(body=body))

    def find_error(self, status: int, body: bytes) -> str | None:
        """How a reply differs from the expected one, or None if it is right."""
        if status != 200:
            return None if status == self.status else f"HTTP {status}"
        if self.status != 200 or find_problem(TASK.name, status, body, len(self.results)):
            return WRONG_ANSWER
        reply = json.loads(body)
        results = reply.get("results", [reply]) if isinstance(reply, dict) else []
        rankings = [each for each in results if "predictions" in each]  # not stock's format
        agreements = list(map(_agreement, rankings, self.results))
        return None if agreements == [1] * len(self.results) else WRONG_ANSWER


def _agreement(*results: Any) -> float:
    """Requests and versions differ in top_k, so this compares the labels that both must have."""
    count = max(1, min(len(each["predictions"]) for each in results))
    return TASK.agreement(*({"predictions": each["predictions"][:count]} for each in results))


Schedule = Iterable[tuple[float, Request]]  # each request, after its seconds from the start


def poisson(rate: float, requests: Iterable[Request], seconds: float) -> Schedule:
    return zip(arrivals(rate, seconds, seed=0), requests, strict=False)


def send(url: str, schedule: Schedule) -> list[Sample]:
    """Send in an open loop, and wait for every reply. Samples have `time.monotonic()` times."""
    return asyncio.run(_send_all(url, schedule, time.monotonic()))


def closed_loop(url: str, users: int, requests: Iterator[Request], seconds: float) -> list[Sample]:
    """Each user sends its next request as soon as it has a reply."""
    samples, end = list[Sample](), time.monotonic() + seconds

    async def user(http: aiohttp.ClientSession) -> None:
        while (now := time.monotonic()) < end:
            samples.append(await _post(http, url, next(requests), now))

    async def run() -> None:
        async with _session() as http:
            await asyncio.gather(*(user(http) for _ in range(users)))

    asyncio.run(run())
    return samples


@contextmanager
def background_load(url: str, rate: float, requests: Iterable[Request]) -> Iterator[list[Sample]]:
    """Send requests while the block runs. The list gets its samples when the block ends."""
    stop, samples = Event(), list[Sample]()
    schedule = poisson(rate, requests, _MAX_BACKGROUND_SECONDS)
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send, url, takewhile(lambda _: not stop.is_set(), schedule))
        try:
            yield samples
        finally:
            stop.set()
            samples += sending.result()


def error_kinds(samples: Sequence[Sample]) -> set[str]:
    return {sample.error for sample in samples if sample.error}


def describe_counts(samples: Sequence[Sample]) -> str:
    counts = Counter(sample.error or "good" for sample in samples)
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())


def _session() -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
    connector = aiohttp.TCPConnector(limit=0, ssl=False)  # the server is our own, on loopback
    return aiohttp.ClientSession(connector=connector, timeout=timeout)


async def _send_all(url: str, schedule: Schedule, start: float) -> list[Sample]:
    async with _session() as http:
        sending = []
        for offset, request in schedule:
            await asyncio.sleep(start + offset - time.monotonic())
            sending.append(asyncio.create_task(_post(http, url, request, start + offset)))
        return list(await asyncio.gather(*sending))


async def _post(http: aiohttp.ClientSession, url: str, request: Request, due: float) -> Sample:
    payload, sent = request.payload, time.monotonic()
    headers = {"Content-Type": payload.content_type, "Content-Length": str(len(payload.body))}
    if request.model:
        headers["serve_multiplexed_model_id"] = request.model  # Ray Serve routes by this
    data = payload.body if len(payload.body) <= _CHUNK_BYTES else _chunks(payload.body)
    try:
        async with http.post(url + request.model, data=data, headers=headers) as response:
            error = request.find_error(response.status, await response.read())
    except TimeoutError:
        error = NO_REPLY
    except (aiohttp.ClientError, OSError):
        error = "connection failed"
    return Sample(url, due, sent, time.monotonic(), payload.files, error)


async def _chunks(body: bytes) -> AsyncIterator[bytes]:
    """Given a large body at once, asyncio would hold a copy of it for each connection."""
    for start in range(0, len(body), _CHUNK_BYTES):
        yield body[start : start + _CHUNK_BYTES]
