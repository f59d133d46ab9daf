"""Threads that help a worker with a long batch, for as long as the server has idle cores."""

import os
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from servekit.runtime.allocator import release_freed_memory
from servekit.runtime.cores import available_cores
from servekit.runtime.engines.network import Network, own_engines

_MOST_HELPERS = 3  # each takes an engine's memory, and they share the interpreter's lock


def most_helpers() -> int:
    return min(_MOST_HELPERS, available_cores() - 1)


class Helpers:
    def __init__(self, step: Callable[[], bool], networks: Collection[Network]) -> None:
        """`step` does a piece of the work, and returns False once none is left."""
        self._step = step
        self._cores_each = max((each._threads for each in networks), default=1)
        self.most = most_helpers() if all(each._may_be_copied for each in networks) else 0
        self._threads: dict[int, threading.Thread] = {}

    def start(self, most: int) -> None:
        """Start the helpers for which there are cores now."""
        for rank in range(1, min(most, self.most) + 1):
            is_running = rank in self._threads and self._threads[rank].is_alive()
            if not is_running and self._has_cores(rank):
                self._threads[rank] = threading.Thread(target=self._help, args=[rank])
                self._threads[rank].start()

    def join(self) -> None:
        for thread in self._threads.values():
            thread.join()
        if self._threads:
            release_freed_memory()

    def _help(self, rank: int) -> None:
        with own_engines():
            while self._has_cores(rank) and self._step():
                pass

    def _has_cores(self, rank: int) -> bool:
        """The front keeps the count of idle cores in a file of one byte."""
        with suppress(KeyError, OSError, IndexError):  # under no server, or plain TorchServe
            idle = Path(os.environ["SERVEKIT_IDLE_CORES"]).read_bytes()[0]
            return idle >= rank * self._cores_each
        return False
