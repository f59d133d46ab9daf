"""The pages that a batch has yet to read, in an order that is fair to its requests."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from servekit.runtime.errors import RequestError, attempt
from servekit.runtime.handlers.base import Job
from servekit.runtime.media.documents import Document

MOST_OPEN = 4  # an open PDF keeps a process


@dataclass(eq=False)
class Reading:
    job: Job
    document: Document
    unread: deque[int]
    results: dict[int, Any] = field(default_factory=dict)  # by the page's index
    error: RequestError | None = None


class PageQueue:
    """Threads may share a queue."""

    def __init__(self, readings: Sequence[Reading]) -> None:
        self._readings = readings
        self._spent_ns: Counter[int] = Counter()  # by request
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return sum(len(each.unread) for each in self._readings)

    def read_next(self, read: Callable[[Reading, int], Any]) -> bool:
        """Read one page. Returns False if none was left."""
        with self._lock:
            if not (waiting := [each for each in self._readings if each.unread]):
                return False
            current = min(waiting, key=self._priority)
            index = current.unread.popleft()
        start = time.monotonic_ns()
        result = attempt(read, current, index)
        with self._lock:
            self._spent_ns[current.job.request] += time.monotonic_ns() - start
            if isinstance(result, RequestError):
                current.error = current.error or result
                current.unread.clear()
            current.results[index] = result
        if len(self._readings) > MOST_OPEN:
            current.document.close()
        return True

    def _priority(self, reading: Reading) -> tuple[int, float]:
        """The request that has had the least time goes next, and a tie goes to the smallest page.
        So when time runs out, the heavy request fails and the light ones do not."""
        return self._spent_ns[reading.job.request], reading.document.pixels(reading.unread[0])
