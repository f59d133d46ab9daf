"""Temporary folders that don't outlast their process, however it ends."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from servekit.common.errors import UserError
from servekit.common.files import writing
from servekit.common.locks import locked

# Waits for its input to close, which happens even after kill -9. `kill 0` ends its process group.
_JANITOR = 'trap "" HUP TERM; read line; "$@"; rm -rf -- "$0"; kill -KILL 0'
_LOCK = ".lock"


class Scratch(NamedTuple):
    folder: Path
    process_group: int  # a child that joins it is killed as the folder is removed


@contextmanager
def scratch(parent: Path, prefix: str, clean_up: Sequence[str] = ()) -> Iterator[Scratch]:
    """The command `clean_up` is given the folder's path, just before the folder is removed."""
    remove_abandoned(parent, prefix)
    with ExitStack() as stack:
        # Locked under another name, so that no other process takes it for an abandoned one.
        new = Path(tempfile.mkdtemp(prefix=".new", dir=parent))
        stack.enter_context(locked(new / _LOCK))
        folder = new.rename(parent / f"{prefix}{new.name.removeprefix('.new')}")
        path = str(folder.absolute())
        command = ["sh", "-c", _JANITOR, path, *([*clean_up, path] if clean_up else [])]
        janitor = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
        )
        # A forked child may hold the pipe open, so closing it is not enough.
        stack.callback(janitor.communicate, b"\n")
        with writing(parent):
            yield Scratch(folder, janitor.pid)


def remove_abandoned(parent: Path, prefix: str) -> None:
    """Remove the folders that a power cut has left, or a kill of the whole container."""
    for folder in parent.glob(f"{prefix}*"):
        with suppress(OSError, UserError):
            if not folder.is_symlink() and folder.stat().st_uid == os.getuid():
                with locked(folder / _LOCK, if_busy="in use"):
                    shutil.rmtree(folder)
