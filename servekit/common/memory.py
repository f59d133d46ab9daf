"""Reads how much memory processes hold, and how much the machine or container has."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from servekit.runtime.cores import cgroup_folders

MIB = 2**20

Sizes = dict[str, int]  # in bytes, by Linux's names: Pss, Private_Dirty, VmHWM and so on


def sizes_of(pid: int, file: str = "smaps_rollup") -> Sizes:
    """The sizes in one of a process's files in /proc. A process that has ended has none."""
    return _sizes(_proc_file(pid, file))


def sizes_by_mapping(pid: int) -> Iterator[tuple[str, Sizes]]:
    """Each mapping's file, which is empty for anonymous memory, and the mapping's sizes."""
    _, *parts = re.split(r"^[\da-f]+-(?:\S+ +){5}(.*)", _proc_file(pid, "smaps"), flags=re.M)
    return zip(parts[::2], map(_sizes, parts[1::2]), strict=True)


def in_session(session: int) -> set[int]:
    """A server's session holds the JVM, the workers, and whatever handlers have started."""
    pids = set()
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getsid(pid) == session:
                pids.add(pid)
    return pids


def session_mib(session: int) -> float:
    """The summed PSS of a session's processes, which counts each page once."""
    return sum(sizes_of(pid).get("Pss", 0) for pid in in_session(session)) / MIB


def memory_mib(pids: Iterable[int], shared: bool = True) -> float:
    """Sum the processes' anonymous pages and, with `shared`, count their libraries once.

    PSS would do that too, but it shrinks whenever another server maps the same libraries.
    """
    own, mapped = 0, [0]
    for sizes in filter(None, map(sizes_of, pids)):
        own += sizes.get("Pss_Anon", sizes["Anonymous"])  # Linux has Pss_Anon from 5.3
        mapped.append(sizes["Rss"] - sizes["Anonymous"])
    return (own + (max(mapped) if shared else 0)) / MIB


def machine_bytes() -> int:
    """The machine's memory, or its cgroup's limit if that is lower."""
    return min([psutil.virtual_memory().total, *(limit for _, limit in _cgroup_limits())])


def available_mib() -> float:
    """The available memory, within any container's limit, which psutil overlooks."""
    available: int = psutil.virtual_memory().available
    for folder, limit in _cgroup_limits():
        counts = (folder / "memory.stat").read_text()
        used = re.findall(r"^(?:anon|shmem|total_rss) (\d+)", counts, re.M)
        available = min(available, limit - sum(map(int, used)))
    return available / MIB


def _cgroup_limits() -> Iterator[tuple[Path, int]]:
    for folder in cgroup_folders("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # "max" is no limit
                yield folder, int((folder / name).read_text())


def _proc_file(pid: int, name: str) -> str:
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text(errors="surrogateescape")
    return ""


def _sizes(text: str) -> Sizes:
    lines = re.findall(r"^(\w+):\s+(\d+) kB", text, re.M)
    return {name: 1024 * int(size) for name, size in lines}
