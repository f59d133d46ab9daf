"""One input of a batch job, and reading it from a disk or a store."""

import errno
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt

from servekit.common.answering import read_within
from servekit.common.files import DiskFull, writing
from servekit.common.input_files import IMAGE_SUFFIXES
from servekit.common.stores import Place, validators_of
from servekit.runtime.errors import RequestError
from servekit.runtime.protocols.plain import check_size
from servekit.runtime.record import Limits

T = TypeVar("T")

WEB = ("http://", "https://")
_MOUNT_FAILURES = (errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_ATTEMPTS, _LONGEST_WAIT = 4, 30


class Unreadable(RequestError):
    """The file is missing, or may not be read."""


class StoreFailed(Exception):
    """The store or mount failed. The file gets no output line, so a later run retries it."""


def location_of(name: str) -> str:
    """The same text for `photos/a.jpg`, `./photos/a.jpg` and the absolute path."""
    return name if re.match(r"[\w+.-]+:", name) else os.path.abspath(name)  # noqa: PTH100


def tag_of(facts: Mapping[str, Any]) -> str:
    """A store gives a file's time in another form when it lists it, so an ETag stands alone."""
    found = {key.lower(): value for key, value in validators_of(facts).items()}
    return " ".join(
        [str(facts.get("size")), *([found["etag"]] if "etag" in found else found.values())]
    )


class Source(NamedTuple):
    name: str  # as written in the output
    key: str  # the same on every machine, wherever the folder is mounted
    path: str
    place: Place | None = None
    size: int = 0  # from a store's listing; 0 if unknown
    tag: str = ""  # the same, for `stamp`

    @property
    def location(self) -> str:
        return location_of(self.name)

    def stamp(self) -> str:
        """A text that changes with the file's content. It is empty if the file can't be reached."""
        if self.tag:
            return self.tag
        try:
            if self.place is None:
                status = Path(self.path).stat()
                return f"{status.st_size} {status.st_mtime_ns}"
            system, own_path = self.place.open()
            return tag_of(system.info(self.path or own_path))
        except Exception:  # each library raises its own, and reading the file reports it
            return ""

    def is_in_shard(self, index: int, count: int) -> bool:
        """Shard by a hash of the key, so that adding files moves no other file."""
        return int.from_bytes(hashlib.sha256(os.fsencode(self.key)).digest()) % count == index

    def read(self, limits: Limits) -> bytes:
        if self.place is None:
            with self._local_file() as path:
                return read_within(path, limits)
        check_size(self.size, limits)
        return bytes(self._fetch(self.place, lambda system, path: system.cat_file(path)))

    def local_copy(self, folder: Path, limits: Limits) -> "Source":
        """This file if it is local, or else a copy in `folder`. Only an image has a size limit."""
        if self.place is None:
            with self._local_file() as path, path.open("rb"):
                return self
        if PurePosixPath(self.key).suffix.lower() in IMAGE_SUFFIXES:
            check_size(self.size, limits)
        copy = folder / "input"
        self._fetch(
            self.place, writing(copy)(lambda system, path: system.get_file(path, str(copy)))
        )
        return self._replace(path=str(copy), place=None)

    @contextmanager
    def _local_file(self) -> Iterator[Path]:
        try:
            if not stat.S_ISREG((path := Path(self.path)).stat().st_mode):  # a pipe would never end
                raise Unreadable("Can't read the file: it is a folder, a pipe or a device.")
            yield path
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            if getattr(error, "errno", None) in _MOUNT_FAILURES:
                raise StoreFailed(f"Can't read {self.name}: {reason}.") from None
            raise Unreadable(f"Can't read the file: {reason}.") from None

    def _fetch(self, place: Place, get: Callable[[Any, str], T]) -> T:
        retrying = Retrying(
            retry=retry_if_exception(_will_pass),
            wait=_wait_seconds,
            stop=stop_after_attempt(_ATTEMPTS),
            reraise=True,
        )
        try:
            system, own_path = place.open()
            return retrying(get, system, self.path or own_path)
        except DiskFull:
            raise
        except Exception as error:  # each library raises its own
            reason = place.explain(error)
            # A dead link is a bad input. A store's refusal may only mean that a key has expired.
            is_dead = self.name.startswith(WEB) and not _will_pass(error)
            if is_dead or isinstance(error, FileNotFoundError):
                raise Unreadable(f"Can't read the file: {reason}.") from None
            raise StoreFailed(f"Can't read {self.name}: {reason}.") from None


def _will_pass(error: BaseException) -> bool:
    return getattr(error, "status", None) in _PASSING_STATUSES


def _wait_seconds(state: RetryCallState) -> float:
    headers = getattr(state.outcome and state.outcome.exception(), "headers", None) or {}
    asked = headers.get("Retry-After", "")
    return min(int(asked) if asked.isdecimal() else 2 ** (state.attempt_number - 2), _LONGEST_WAIT)
