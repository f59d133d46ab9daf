"""Fetches the files that messages name, from the allowed stores and from nowhere else."""

import errno
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote as percent_encoded

from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.common.stores import Place, place_in_store
from servekit.offline.batch.source import Unreadable
from servekit.offline.stream.interfaces import Unavailable
from servekit.runtime.errors import BadRequest, RequestError, TooLarge
from servekit.runtime.messages import quote

_MAX_NAME_BYTES = 1024
_LEADS_OUTSIDE = re.compile(r"(^|/)\.{0,2}(/|$)|[\\\x00-\x1f\x7f]")
_BUCKETS = {"s3", "gs", "gcs", "abfs", "az"}  # which have no links
_PASSING_STATUSES = (401, 408, 429)  # and the 5xx. A password may have expired.
_FILE_ERRORS = (errno.ENOTDIR, errno.EISDIR, errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP)
# S3 also denies access to a missing file, if the keys may not list the bucket.
_FILE_CODES = ("AccessDenied", "InvalidObjectState", "InvalidRange", "KeyTooLongError", "NoSuchKey")


class Sources:
    def __init__(self, project: Project, names: Sequence[str]) -> None:
        self.names = [each.removesuffix(":") for each in names]
        self._stores = {name: _Store(place_in_store(project, name, "")) for name in self.names}

    def read(self, source: bytes, max_bytes: int) -> bytes:
        """Raises a RequestError if the name or its file is at fault, and else Unavailable."""
        text = source.decode(errors="replace")
        store, _, name = text.partition(":")
        if store not in self._stores or name.startswith("//"):
            allowed = f"one of {', '.join(self.names)}" if self.names else "a store in --sources"
            raise BadRequest(f"Write `source` as STORE:FILE, with {allowed}. It is {quote(text)}.")
        if _LEADS_OUTSIDE.search(name := name.removeprefix("/")) or len(source) > _MAX_NAME_BYTES:
            raise BadRequest(
                f"{quote(text)} is no plain path within its store. Leave out `..`, backslashes and "
                f"empty parts, and keep it under {_MAX_NAME_BYTES:,} bytes."
            )
        data = self._stores[store].read(name, max_bytes + 1)
        if len(data) > max_bytes:
            raise TooLarge(
                f"{quote(text)} is larger than {max_bytes / 2**20:g} MiB. Raise the model's "
                "limits.request_mib, or use `servekit batch`."
            )
        return data


class _Store:
    def __init__(self, place: Place) -> None:
        self._place, (self._system, self._root) = place, place.open()
        protocol = self._system.protocol
        kinds = {protocol} if isinstance(protocol, str) else set(protocol)
        readers = [
            ({"file"}, self._from_disk),
            ({"http"}, self._from_web),
            (_BUCKETS, self._from_bucket),
        ]
        if not (usable := [read for own, read in readers if own & kinds]):
            raise UserError(
                f"--sources takes folders, S3, GCS, Azure and HTTP, and {place.shown} is none."
            )
        self._read = usable[0]

    def read(self, name: str, count: int) -> bytes:
        """A file's first `count` bytes."""
        try:
            return self._read(name, count)
        except (RequestError, Unavailable):
            raise
        except Exception as error:  # each library raises its own
            reason = getattr(error, "strerror", None) if self._read == self._from_disk else None
            file = quote(self._place.shown + name)
            problem = f"Can't read {file}: {reason or self._place.explain(error)}."
            raise (Unreadable if _is_files_fault(error) else Unavailable)(problem) from None

    def _from_disk(self, name: str, count: int) -> bytes:
        if not (root := Path(os.path.realpath(self._root))).is_dir():
            raise Unavailable(f"The folder of {self._place.shown} is missing. Is it mounted?")
        # This opens nothing yet, and shows where the links led even if they change afterwards.
        handle = os.open(root / name, os.O_PATH)
        try:
            if not (link := Path(f"/proc/self/fd/{handle}")).readlink().is_relative_to(root):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
            if not stat.S_ISREG(os.fstat(handle).st_mode):
                raise Unreadable(f"{quote(name)} is a folder, a pipe or a device.")
            with link.open("rb") as file:
                return file.read(min(count, os.fstat(handle).st_size))
        finally:
            os.close(handle)

    def _from_bucket(self, name: str, count: int) -> bytes:
        return bytes(self._system.cat_file(f"{self._root.rstrip('/')}/{name}", start=0, end=count))

    def _from_web(self, name: str, count: int) -> bytes:
        from fsspec.asyn import sync
        from yarl import URL

        base, mark, query = self._root.partition("?")
        url = f"{str(URL(base)).rstrip('/')}/{percent_encoded(name)}{mark}{query}"
        return bytes(sync(self._system.loop, self._download, URL(url, encoded=True), count))

    async def _download(self, url: Any, count: int) -> bytearray:
        session, data = await self._system.set_session(), bytearray()
        async with session.get(url, **self._system.kwargs | {"allow_redirects": False}) as reply:
            reply.raise_for_status()
            if reply.status != 200:
                raise Unreadable(f"The store answered {reply.status}, and no redirect is followed.")
            while len(data) < count and (chunk := await reply.content.read(count - len(data))):
                data += chunk
        return data


def _is_files_fault(error: Exception) -> bool:
    answer = getattr(error.__cause__, "response", None)
    if isinstance(answer, dict):  # S3's
        return answer.get("Error", {}).get("Code") in _FILE_CODES
    status = (
        getattr(error, "status", None)
        or getattr(error, "status_code", None)
        or getattr(error, "code", None)
    )
    if isinstance(status, int):
        return 400 <= status < 500 and status not in _PASSING_STATUSES
    is_forbidden = isinstance(error, PermissionError) and error.errno == errno.EACCES
    return (
        isinstance(error, FileNotFoundError)
        or is_forbidden
        or getattr(error, "errno", None) in _FILE_ERRORS
    )
