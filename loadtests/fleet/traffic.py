"""The benchmark's traffic, and the memory of a server while it runs."""

import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

from loadtests.drills.client import Request, send
from servekit.bench.analysis.runs import Sample
from servekit.common.errors import UserError
from servekit.common.memory import session_mib

ZIPF_EXPONENT = 1.5
_SAMPLE_SECONDS = 2  # reading every process's PSS takes a twentieth of that

Requests = Mapping[str, Sequence[Request]]  # by model, the most popular first


def zipf(requests: Requests, seed: int) -> Iterator[Request]:
    rng, models = random.Random(seed), list(requests.values())
    weights = [rank**-ZIPF_EXPONENT for rank in range(1, len(models) + 1)]
    while True:
        yield rng.choice(rng.choices(models, weights)[0])


def lone_ms(url: str, request: Request) -> float:
    """Time one request, which must get the right answer."""
    (sample,) = send(url, [(0, request)])
    if sample.error:
        raise UserError(f"{request.model} did not answer rightly: {sample.error}.")
    return sample.latency_ms


def median_ms(samples: Sequence[Sample]) -> float:
    return statistics.median(each.latency_ms for each in samples)


def answers_a_second(samples: Sequence[Sample], start: float, end: float) -> float:
    """The rate of right answers, between two times that count from the first request."""
    first = min(each.due for each in samples)
    return sum(start <= s.end - first < end for s in samples if not s.error) / (end - start)


@contextmanager
def watching_memory(session: int, readings: list[float]) -> Iterator[None]:
    done = Event()

    def watch() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            readings.append(session_mib(session))

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield
        finally:
            done.set()
    watching.result()
    readings.append(session_mib(session))
