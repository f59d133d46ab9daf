"""Finding the contestants' processes. As a program, it ends them when its input closes."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

import psutil

OWNER = "SERVEKIT_STUDY_OWNER"  # a contestant's folder; it marks even an orphaned process


def processes_under(folder: Path) -> list[psutil.Process]:
    """Those started for this folder, or for any inside it."""
    marks = {each: (each.info["environ"] or {}) for each in psutil.process_iter(["environ"])}
    return [each for each, own in marks.items() if Path(own.get(OWNER, "")).is_relative_to(folder)]


def clear(folder: Path) -> None:
    while processes := processes_under(folder):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=0.1)
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def self_clearing_folder() -> Iterator[Path]:
    """Another process clears it, so that this happens even if we are killed. It lies outside the
    project, as sockets need short paths."""
    folder = Path(mkdtemp(prefix="study-")).resolve()
    command = [sys.executable, "-P", __file__, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as janitor:
        try:
            yield folder
        finally:
            janitor.communicate()


if __name__ == "__main__":
    sys.stdin.read()
    clear(Path(sys.argv[1]))
