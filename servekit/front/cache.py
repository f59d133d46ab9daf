"""A cache of compiled code in ~/.cache/servekit/front/, shared by all of a user's projects."""

import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from servekit.common.locks import locked

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """Return the entry `name`, calling `build` if it is missing or damaged.

    Concurrent callers wait for one build. Where the cache can't be used, every call builds.
    """
    with ExitStack() as stack:
        try:
            entry = stack.enter_context(locked(_private_folder() / name))
            _check_private(os.fstat(entry.fileno()))  # the folder may have been swapped since
            entry.seek(0)
            checksum, content = entry.read(_CHECKSUM_BYTES), entry.read()
        except (OSError, RuntimeError):  # such as a read-only home folder, or none
            return build()
        if checksum != hashlib.sha256(content).digest():
            content = build()
            with suppress(OSError), stack:  # a full disk may fail only as the file is closed
                entry.truncate(0)
                entry.write(hashlib.sha256(content).digest() + content)
        return content


def _private_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "servekit", "front")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _check_private(folder.stat(), forbidden_mode=0o077)
    return folder


def _check_private(facts: os.stat_result, forbidden_mode: int = 0) -> None:
    """The server runs what the cache holds, so no other user may have access to it."""
    if facts.st_uid != os.geteuid() or facts.st_mode & forbidden_mode:
        raise PermissionError
