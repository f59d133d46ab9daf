"""Finding and killing the servers' processes. As a script, this clears the folder given."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir

import psutil

from servekit.common.scratch import scratch

OWNER_VARIABLE = "SERVEKIT_STUDY_OWNER"  # set to a server's folder; even orphans keep it


def processes_under(folder: Path) -> list[psutil.Process]:
    """The processes that were started for this folder, or for a folder inside it."""
    environments = {each: (each.info["environ"] or {}) for each in psutil.process_iter(["environ"])}
    return [
        each
        for each, env in environments.items()
        if Path(env.get(OWNER_VARIABLE, "")).is_relative_to(folder)
    ]


def clear(folder: Path) -> None:
    """Kill the folder's processes, and delete it."""
    while processes := processes_under(folder):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=0.1)
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def self_clearing_folder() -> Iterator[Path]:
    """A scratch folder whose processes end with it. It lies outside the project, because sockets
    need short paths."""
    with scratch(Path(gettempdir()).resolve(), "study-", [sys.executable, "-P", __file__]) as made:
        yield made.folder


if __name__ == "__main__":
    clear(Path(sys.argv[1]))
