"""Reads and writes a PDF. One can loop, crash or exhaust memory, so it is opened in a separate
process (pdf_process/) that the worker survives."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from servekit.runtime.clock import Clock
from servekit.runtime.errors import CorruptImage, OutOfTime
from servekit.runtime.media.text_layer import TextLayer
from servekit.runtime.types import Json

_BAD_FILE, _LOCKED, _NO_LIBRARY = 3, 4, 5  # the process's exit statuses

# The time limits for one page, so that the batch's other requests still have time.
_SHARE_OF_BUDGET = 0.25
_MAX_SECONDS = 60


def is_pdf(data: bytes) -> bool:
    return b"%PDF-" in data[:1024]  # readers allow this much before the signature


class Pdf:
    """Threads may share one. Its process starts when it is needed, and lasts until `close`."""

    def __init__(self, source: bytes | Path, clock: Clock) -> None:
        self._source, self._clock = source, clock
        self._running: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None
        self._lock = threading.RLock()

    def count_pages(self) -> int:
        return int(self._ask("count_pages")[0])

    def is_signed(self) -> bool:
        return bool(self._ask("is_signed")[0])

    def render(self, index: int, megapixels: float, without_text: bool) -> Image.Image:
        """The page's `info["undrawn_text"]` lists the lines that no font could draw."""
        facts, pixels = self._ask("render", index, megapixels * 1e6, without_text)
        page = Image.frombytes("RGB", facts["size"], pixels, "raw", "RGBX")
        page.info["undrawn_text"] = facts["undrawn"]
        return page

    def text_layer(self, index: int, megapixels: float) -> TextLayer:
        return TextLayer(*self._ask("text_layer", index, megapixels * 1e6))

    def with_text(self, pages: Sequence[tuple[int, Json]]) -> bytes:
        """Return the file with an invisible text layer on these pages, each given by its index."""
        with tempfile.TemporaryDirectory(prefix="servekit-") as folder:
            readings, target = Path(folder, "pages.jsonl"), Path(folder, "searchable.pdf")
            with readings.open("w") as file:
                for each in pages:
                    print(json.dumps(each, default=np.ndarray.tolist), file=file)
            self._ask("add_text", str(readings), str(target), seconds=_MAX_SECONDS + len(pages))
            return target.read_bytes()

    def close(self) -> None:
        with self._lock:
            if self._running:
                (process, errors), self._running = self._running, None
                with suppress(BrokenPipeError), errors, process:
                    process.kill()

    __del__ = close

    def _ask(self, *request: object, seconds: float = _MAX_SECONDS) -> tuple[Any, bytes]:
        with self._lock:
            self._clock.check()
            seconds = min(self._clock.seconds_left, _SHARE_OF_BUDGET * self._clock.budget, seconds)
            process, errors = self._running = self._running or self._start()
            assert process.stdin and process.stdout
            timer = threading.Timer(seconds, process.kill)
            timer.start()
            try:
                with suppress(BrokenPipeError, ValueError):  # the process has ended
                    process.stdin.write(json.dumps(request).encode() + b"\n")
                    process.stdin.flush()
                    reply = json.loads(process.stdout.readline())
                    if len(data := process.stdout.read(reply["bytes"])) == reply["bytes"]:
                        return reply["facts"], data
                status = process.wait()
                is_late = timer.finished.wait(0.05)
            finally:
                timer.cancel()
            errors.seek(0)
            printed = errors.read().decode(errors="replace").strip()
            self.close()
        if is_late:
            self._clock.check()
            raise OutOfTime(
                f"A page of the PDF took over {seconds:.0f} s to render. Send it as an image."
            )
        raise _error_for(status, printed)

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
                [sys.executable, "-Pm", "pdf_process", f"/dev/fd/{file.fileno()}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                pass_fds=[file.fileno()],
                # pypdfium2 may import NumPy, whose threads would each reserve capped memory.
                env=os.environ
                | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(folders)},
            )
        return process, errors


def _error_for(status: int, printed: str) -> Exception:
    if status == _NO_LIBRARY:
        return RuntimeError(f"The PDF renderer can't start:\n{printed}")
    if status == _LOCKED:
        return CorruptImage("The PDF is locked with a password. Send a copy without one.")
    is_bad = status == _BAD_FILE
    reason = printed.splitlines()[-1][:200] if is_bad else "it crashed or ran out of memory"
    return CorruptImage(
        f"The PDF can't be rendered ({reason.rstrip('.')}). Send the whole file, or save it again."
    )
