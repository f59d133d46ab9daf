"""A batch's time: where it went, and how much is left."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from servekit.runtime.errors import OutOfTime


class Clock:
    def __init__(self, budget_seconds: float = math.inf) -> None:
        self._budget = budget_seconds
        self._deadline = time.monotonic() + budget_seconds
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start

    def check(self) -> None:
        """Call this before each piece of slow work."""
        if time.monotonic() > self._deadline:
            raise OutOfTime(
                f"The work did not finish in {self._budget:.0f} s. Send fewer or smaller images "
                "in a request, or raise the model's responseTimeout."
            )

    def server_timing(self) -> str:
        """The stages as a Server-Timing header."""
        return ", ".join(f"{name};dur={spent * 1000:.1f}" for name, spent in self.seconds.items())
