"""Opens a file in a separate process, since a PDF or a video can loop, crash or exhaust memory.

A request is a line of JSON: a command's name and its arguments. A reply is a line of JSON with the
`facts` and a count of `bytes`, and then those bytes. For a bad file the process prints a reason,
and exits.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, ClassVar

from servekit.runtime import memory
from servekit.runtime.clock import Clock
from servekit.runtime.errors import OutOfTime

BAD_FILE, _NO_LIBRARY = 3, 5  # exit statuses

# The time limits for one request, so that the batch's other files still have time.
_SHARE_OF_BUDGET = 0.25
MAX_SECONDS = 60

_WATCH_SECONDS = 0.005
_PIPE_BYTES = 2**20


class ChildProcess(ABC):
    """Threads may share one. The process starts when it is needed, and lasts until `close`."""

    package: ClassVar[str]  # in this folder. It imports nothing of the runtime, to start quickly.
    too_slow: ClassVar[str]  # the error's message, with a field for the seconds
    usual_bytes: float  # that the caller has set aside for the process

    def __init__(self, source: bytes | Path, clock: Clock) -> None:
        self._source, self._clock = source, clock
        self._running: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None
        self._lock = threading.RLock()

    def close(self) -> None:
        with self._lock:
            if self._running:
                (process, errors), self._running = self._running, None
                with suppress(BrokenPipeError), errors, process:
                    process.kill()

    __del__ = close

    @abstractmethod
    def _error_for(self, status: int, reason: str) -> Exception:
        """The error for a process that ended with this exit status."""

    def _ask(self, *request: object, seconds: float = MAX_SECONDS) -> tuple[Any, bytes]:
        with self._lock:
            self._clock.check()
            seconds = min(self._clock.seconds_left, _SHARE_OF_BUDGET * self._clock.budget, seconds)
            process, errors = self._running = self._running or self._start()
            assert process.stdin and process.stdout
            most_bytes = self.usual_bytes + memory.spare() * 2 / 3  # the rest is for the picture
            (watch := _Watch(process, seconds, most_bytes)).start()
            try:
                with suppress(BrokenPipeError, ValueError):  # the process has ended
                    process.stdin.write(json.dumps(request).encode() + b"\n")
                    process.stdin.flush()
                    reply = json.loads(process.stdout.readline())
                    if len(data := process.stdout.read(reply["bytes"])) == reply["bytes"]:
                        return reply["facts"], data
                status = process.wait()
            finally:
                watch.done.set()
                watch.join()
            errors.seek(0)
            printed = errors.read().decode(errors="replace").strip()
            self.close()
        if watch.is_outgrown:
            memory.require(2 * most_bytes)
        if watch.is_late:
            self._clock.check()
            raise OutOfTime(self.too_slow.format(round(seconds)))
        if status == _NO_LIBRARY:
            raise RuntimeError(f"{self.package} can't start:\n{printed}")
        reason = "it crashed or ran out of memory"
        if status == BAD_FILE:
            reason = printed.splitlines()[-1][:200].rstrip(".")
        raise self._error_for(status, reason)

    def _start(self) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        with ExitStack() as stack:
            if isinstance(self._source, Path):
                file: IO[bytes] = stack.enter_context(self._source.open("rb"))
            else:
                file = stack.enter_context(tempfile.TemporaryFile())
                file.write(self._source)
                file.flush()
            folders = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
            errors = tempfile.TemporaryFile()  # noqa: SIM115
            process = subprocess.Popen(
                [sys.executable, "-Pm", self.package, f"/dev/fd/{file.fileno()}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                pass_fds=[file.fileno()],
                pipesize=_PIPE_BYTES,
                # NumPy's threads would each reserve capped memory.
                env=os.environ
                | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(folders)},
            )
        return process, errors


class _Watch(threading.Thread):
    """Kills a process that runs too long, or outgrows the memory that its request was allowed.
    Under a limit of the system's, PDFium might leave out a picture and carry on."""

    def __init__(self, process: "subprocess.Popen[bytes]", seconds: float, most: float) -> None:
        super().__init__()
        self._process, self._deadline, self._most = process, time.monotonic() + seconds, most
        self.done, self.is_late, self.is_outgrown = threading.Event(), False, False

    def run(self) -> None:
        while not self.done.wait(_WATCH_SECONDS):
            self.is_late = time.monotonic() > self._deadline
            self.is_outgrown = memory.anonymous_bytes(self._process.pid) > self._most
            if self.is_late or self.is_outgrown:
                self._process.kill()
                return
