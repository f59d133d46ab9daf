"""Measures the memory of the server's processes, cheaply enough for ten times a second."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from servekit.common.memory import MIB, in_session, sizes_of

_PAGE = os.sysconf("SC_PAGE_SIZE")
_NOTABLE_CHANGE = 2 * MIB
_SEARCH_SECONDS = 2.0
_REFRESH_SECONDS = 0.2
_LARGE_PROCESS_BYTES = 100 * MIB
_BYTES_A_SECOND_OF_AGE = 50 * MIB  # a reading of 500 MiB is good for 10 s


@dataclass(frozen=True)
class Reading:
    resident: int = 0
    proportional: int = 0  # PSS, whose sum over processes counts each page once
    private: int = 0  # what the process's end would free
    at: float = 0

    def is_stale(self, now: float) -> bool:
        return now - self.at > self.resident / _BYTES_A_SECOND_OF_AGE


class Meter:
    """Reading a PSS takes milliseconds. So it is read when the resident size, which is free to
    read, has changed, and otherwise one process at a time. A large process takes longest, so
    for a while its PSS is taken to change as its resident size does."""

    def __init__(self, session: int) -> None:
        self._session = session
        self._readings: dict[int, Reading] = {}
        self._searched = self._refreshed = 0.0

    @property
    def total(self) -> int:
        return sum(each.proportional for each in self._readings.values())

    def of(self, pid: int) -> Reading:
        return self._readings.get(pid, Reading())

    def update(self, workers: Collection[int], active: Collection[int], now: float) -> None:
        """`active` are the workers that have loaded or run something since the last update."""
        due = {*active, *(set(workers) ^ self._readings.keys())}
        if now - self._searched > _SEARCH_SECONDS:
            self._searched = now
            due |= in_session(self._session)
        oldest = None
        if self._readings and now - self._refreshed > _REFRESH_SECONDS:
            self._refreshed = now
            due.add(oldest := min(self._readings, key=lambda pid: self._readings[pid].at))
        for pid in due:
            self.read(pid, now, pid == oldest and self.of(pid).is_stale(now))

    def read(self, pid: int, now: float, is_forced: bool = True) -> None:
        try:
            resident = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * _PAGE
            last = self.of(pid)
            change = resident - last.resident
            if not is_forced and last.private > _LARGE_PROCESS_BYTES and not last.is_stale(now):
                self._readings[pid] = Reading(
                    resident, last.proportional + change, last.private + change, last.at
                )
            elif is_forced or abs(change) > _NOTABLE_CHANGE:
                sizes = sizes_of(pid)
                private = sizes["Private_Clean"] + sizes["Private_Dirty"]
                self._readings[pid] = Reading(resident, sizes["Pss"], private, now)
        except (OSError, KeyError):  # the process has ended
            self._readings.pop(pid, None)


def freed_since_peak(pid: int) -> int:
    sizes = sizes_of(pid, "status")
    return sizes.get("VmHWM", 0) - sizes.get("VmRSS", 0)
