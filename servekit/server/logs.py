"""The server's log files, and finding the cause of a failure in them."""

import re
import time
from collections.abc import Iterator
from pathlib import Path

from servekit.project import Project

# As log4j2.xml lays a line out. A worker's threads are named W-9000-MODEL_VERSION-stdout.
_WORKER_LINE = re.compile(r"^\S+ \S+ \w+ +\[(W-\d+-(.+)_[^_]+)-std(?:out|err)\] (.*)$", re.M)
_WORKER_DIED = "Backend worker process died."


class Logs:
    def __init__(self, project: Project) -> None:
        self.folder = project.state / "logs"
        self.main = self.folder / "server.log"
        self.console = self.folder / "console.log"  # what the JVM prints outside its logger

    def begin(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.main.exists():
            self.main.replace(self.folder / "previous.log")
        self.main.touch()

    def tail(self, count: int) -> list[str]:
        lines = (_read(self.console) + _read(self.main)).splitlines()
        return lines[-count:] if count else []

    def follow(self) -> Iterator[str]:
        """Each new line, for ever, across roll-overs and restarts."""
        position = self.main.stat().st_size
        while True:
            time.sleep(0.2)
            if not self.main.exists():
                continue
            with self.main.open("rb") as file:
                position = file.seek(position if position <= self.main.stat().st_size else 0)
                whole_lines = b"".join(file.read().rpartition(b"\n")[:2])
            position += len(whole_lines)
            yield from whole_lines.decode(errors="replace").splitlines()

    def a_worker_died(self) -> bool:
        return _WORKER_DIED in _read(self.main)

    def failure(self, model: str | None = None) -> str:
        """The first traceback of a worker, or else the log's last lines."""
        output: dict[tuple[str, str], list[str]] = {}
        for worker, name, text in _WORKER_LINE.findall(_read(self.main)):
            output.setdefault((worker, name), []).append(text)
        for (_, name), lines in output.items():
            if model in (None, name) and (traceback := _first_traceback(lines)):
                return f"A worker of {name} said:\n" + "\n".join(traceback)
        lines = [line for line in self.tail(200) if not line.startswith("\tat ")]
        return "The log ends:\n" + "\n".join(lines[-20:])


def _first_traceback(lines: list[str]) -> list[str]:
    """Up to where TorchServe reports the death, restarts the worker, or adds its own traceback."""
    start = next((n for n, line in enumerate(lines) if "Traceback (most recent" in line), None)
    if start is None:
        return []
    ends = (_WORKER_DIED, "Listening on ", "s_name_part0=")
    end = next((n for n in range(start, len(lines)) if lines[n].startswith(ends)), len(lines))
    return lines[start:end][-40:]


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
