"""Runs several quiet models' workers as threads of one process, which saves memory and forks.

The front sees each thread as a worker, with its own sockets. The models' archives all have the
same runtime, which keeps each worker's state apart: see runtime/worker_local.py.
"""

import gc
import json
import logging
import os
import shutil
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from servekit.runtime.allocator import release_freed_memory, use_one_heap
from servekit.runtime.record import ENTRY_FILE
from servekit.runtime.types import Json

MESSAGE_BYTES = 2**16
_SWITCH_SECONDS = 0.001  # that a request waits for the GIL, while another model loads


class _ThreadOutput(threading.local):
    """Stands in for sys.stdout, so that the front logs each line under the right model."""

    def __init__(self, fallback: Any) -> None:
        self.stream = fallback

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def copy_runtime(archive_folder: Path, copy: Path) -> Path:
    """A shared process imports from a copy, since a deploy may delete any archive's folder."""
    if not copy.exists():
        with tempfile.TemporaryDirectory(dir=copy.parent) as temp:
            shutil.copytree(archive_folder / "servekit", (new := Path(temp, "new")) / "servekit")
            shutil.copy(archive_folder / ENTRY_FILE, new)
            with suppress(OSError):  # another process has just made it
                new.rename(copy)
    return copy


def serve_threads(control: socket.socket, run_worker: Callable[[Json], None]) -> None:
    """Start a worker for each message from the fork server, until that closes the socket."""
    use_one_heap()
    sys.setswitchinterval(_SWITCH_SECONDS)
    output = _ThreadOutput(sys.stdout)
    sys.stdout = sys.stderr = output
    logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.INFO, force=True)

    def run(request: Json) -> None:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as printed:  # the JVM may have ended
            printed.connect(request["output"])
            with printed.makefile("w", encoding="utf-8", errors="replace") as output.stream:
                output.stream.reconfigure(line_buffering=True)
                try:
                    run_worker(request)
                except SystemExit:  # the front has closed the worker's connection
                    pass
                except Exception:
                    logging.exception("Backend worker thread died.")
        gc.collect()
        release_freed_memory()
        control.send(request["address"].encode())

    while message := control.recv(MESSAGE_BYTES):
        threading.Thread(target=run, args=[json.loads(message)], daemon=True).start()
    os._exit(0)
