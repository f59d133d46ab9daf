"""Keeps a worker's requests within the memory that the server allows them.

A request that needs more raises NeedsMemory before it takes any. The server then reserves that
much, and sends the request again. With no server, nothing is limited.
"""

import math
import mmap
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from servekit.runtime.errors import RequestError
from servekit.runtime.worker_local import WorkerLocal

MIB = 2**20


class _Allowance(NamedTuple):
    size: float = math.inf
    taken: float = 0  # by what runs around the present step
    is_reserved: bool = False  # whether the server has already given what it could


# A worker runs one batch at a time, and a batch's threads share its allowance.
_allowance = WorkerLocal(_Allowance())


class NeedsMemory(RequestError):
    """The request can run in `needed` bytes, and would be faster in `wanted`."""

    status = 507

    def __init__(self, needed: float, wanted: float) -> None:
        super().__init__(f"The request needs {needed / MIB:,.0f} MiB of memory.")
        self.needed, self.wanted = math.ceil(needed), math.ceil(max(needed, wanted))


def allowing(size: float, is_reserved: bool) -> AbstractContextManager[None]:
    return _allowance_with(size=size, is_reserved=is_reserved)


def holding(size: float) -> AbstractContextManager[None]:
    """Count these bytes in whatever the block requires. Only a batch's own thread may call this."""
    return _allowance_with(taken=_allowance.get().taken + size)


@contextmanager
def _allowance_with(**fields: Any) -> Iterator[None]:
    _allowance.set((before := _allowance.get())._replace(**fields))
    try:
        yield
    finally:
        _allowance.set(before)


def spare() -> float:
    size, taken, _ = _allowance.get()
    return size - taken


def require(needed: float, wanted: float = 0, is_long: bool = False) -> None:
    """A long request always reserves, since it then leaves its batch and runs alone."""
    size, taken, is_reserved = _allowance.get()
    would_wait = wanted > spare() or (is_long and size < math.inf)
    if needed > spare() or (would_wait and not is_reserved):
        raise NeedsMemory(taken + needed, taken + wanted)


def anonymous_bytes(pid: int | str = "self") -> int:
    """A process's resident memory, less the files that it maps."""
    with suppress(OSError):  # it has ended, or this is plain TorchServe on another system
        _, resident, of_files, *_ = Path(f"/proc/{pid}/statm").read_bytes().split()
        return (int(resident) - int(of_files)) * mmap.PAGESIZE
    return 0
