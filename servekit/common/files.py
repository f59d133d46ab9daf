"""Reading users' text files, and writing files atomically."""

import errno
import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from servekit.common.errors import UserError

_FULL = 2**16  # free bytes


class DiskFull(OSError):
    """Its one argument is the path."""

    def __str__(self) -> str:
        return (
            f"The disk is full, so {self.args[0]} can't be written. Free some space, and try again."
        )


def read_text(path: Path) -> str:
    """Read a UTF-8 or UTF-16 file. The text has no byte order mark, and \\n ends every line."""
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the path if the disk fills up. The OS names none, and some libraries hide the cause."""
    try:
        yield
    except DiskFull:
        raise
    except Exception as error:
        folder = next(each for each in (path, *path.parents) if each.is_dir())
        is_refused = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if is_refused or (usage := shutil.disk_usage(folder)).free < _FULL < usage.total:
            raise DiskFull(path) from None
        raise


def replace_file(path: Path, data: bytes) -> None:
    """Write a file atomically. A symlink stays a symlink, and the file keeps its permissions."""
    path = path.resolve()
    new = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with writing(path), new.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, new)
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


def put_in_place(new: Path, path: Path) -> Path:
    """Sync a finished file and then rename it, so that a power cut leaves no partial file."""
    with writing(path), new.open("rb") as file:
        os.fsync(file.fileno())
    return new.replace(path)
