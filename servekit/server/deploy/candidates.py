"""A note of each version that a deploy has loaded and not yet made the default. If the deploy is
killed, `status` and `rollback` find the note."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from pydantic import BaseModel

from servekit.common.files import replace_file
from servekit.server.process import Server


class Candidate(BaseModel):
    format: int = 1
    version: str
    pid: int  # of the deploy
    started: float  # its process's start, since ids are reused

    @property
    def is_abandoned(self) -> bool:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            is_same = abs(process.create_time() - self.started) < 1
            return not is_same or process.status() == psutil.STATUS_ZOMBIE
        return True


@contextmanager
def noting_candidate(server: Server, name: str, version: str) -> Iterator[None]:
    note = Candidate(version=version, pid=os.getpid(), started=psutil.Process().create_time())
    replace_file(_path(server, name), note.model_dump_json().encode())
    try:
        yield
    finally:
        _path(server, name).unlink(missing_ok=True)


def candidate_of(server: Server, name: str) -> Candidate | None:
    with suppress(FileNotFoundError):
        return Candidate.model_validate_json(_path(server, name).read_bytes())
    return None


def _path(server: Server, name: str) -> Path:
    return server.state.temp / f"{name}.candidate"
