"""Notices other processes' CPU use, which makes a measurement on this machine too slow."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import psutil

from servekit.common.errors import UserError
from servekit.runtime.cores import available_cores
from servekit.server.process import Server

T = TypeVar("T")

USUAL_LIMIT = 0.15
_TRIES = 3


@dataclass(frozen=True)
class OtherLoad:
    limit: float  # a share of the cores
    say: Callable[[str], None]

    def measure(self, server: Server, work: Callable[[], T]) -> tuple[T, float]:
        """Repeat `work` until it runs undisturbed. Returns its result, and the others' share."""
        # Under a quota, other work may take the cores beyond it at no cost to us.
        spare = len(os.sched_getaffinity(0)) - (cores := available_cores())
        for tries_left in reversed(range(_TRIES)):
            began, before = time.monotonic(), _others_seconds(server)
            result = work()
            busy = (_others_seconds(server) - before) / (time.monotonic() - began)
            if (share := min(1, max(0, busy - spare) / cores)) <= self.limit:
                return result, share
            problem = f"Other processes used {share:.0%} of the cores"
            if tries_left:
                self.say(f"  {problem}. Measuring again")
        raise UserError(
            f"{problem}, so a plan would ask for too many machines. Stop that work, or raise "
            "--other-load if your servers share their cores in the same way."
        )


def _others_seconds(server: Server) -> float:
    """The busy time of our cores, less that of this command, its children and the server."""
    allowed, times = os.sched_getaffinity(0), psutil.cpu_times(percpu=True)
    seconds = sum(e.user + e.nice + e.system for n, e in enumerate(times) if n in allowed)
    for pid in {os.getpid(), *server.process_ids()}:
        with suppress(psutil.Error):
            seconds -= sum(psutil.Process(pid).cpu_times()[:4])
    return float(seconds)
