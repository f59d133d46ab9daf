"""Times a batch's stages, and enforces its deadline."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from servekit.runtime.errors import OutOfTime

_current: ContextVar["Clock | None"] = ContextVar("clock", default=None)


class Clock:
    def __init__(self, budget_seconds: float = math.inf) -> None:
        self.budget = budget_seconds
        self._deadline = time.monotonic() + budget_seconds
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def extend(self, seconds: float) -> None:
        self._deadline += seconds

    def for_another_thread(self) -> "Clock":
        """A clock with the same deadline, whose stages don't count in this one's."""
        other = Clock(self.budget)
        other._deadline = self._deadline
        return other

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time a stage. Time in a nested stage counts for the nested stage only."""
        start, counted = time.perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            inner = sum(self.seconds.values()) - counted
            self.seconds[name] += time.perf_counter() - start - inner

    def check(self) -> None:
        """Raise OutOfTime if the deadline has passed. Call this before each slow step."""
        if self.seconds_left <= 0:
            raise OutOfTime(
                f"The work did not finish in {self.budget:.0f} s. Send fewer or smaller images, "
                "pages or frames in a request, or raise the model's responseTimeout."
            )

    @contextmanager
    def timing_steps(self) -> Iterator[None]:
        """Time every `slow_step` in this block, and check the deadline before each."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def server_timing(self) -> str:
        """Format the stages' times as a Server-Timing header."""
        return ", ".join(f"{name};dur={spent * 1000:.1f}" for name, spent in self.seconds.items())


@contextmanager
def slow_step(name: str) -> Iterator[None]:
    clock = _current.get() or Clock()
    clock.check()
    with clock.stage(name):
        yield
