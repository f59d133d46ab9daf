"""The memory that a group of processes needs."""

from collections.abc import Iterable
from contextlib import suppress

import psutil


def memory_mib(pids: Iterable[int], shared: bool = True) -> float:
    """Each process's own pages, and the libraries that they share, once. PSS would do that too,
    but it shrinks whenever another server maps the same libraries."""
    own, mapped = 0, [0]
    for pid in pids:
        with suppress(psutil.Error):
            memory = psutil.Process(pid).memory_info()
            own += memory.rss - memory.shared
            mapped.append(memory.shared)
    return (own + shared * max(mapped)) / 2**20
