"""Finding an archive by name, path, URL or STORE:FILE. Remote archives are cached."""

import hashlib
import re
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from servekit.common.archive import Archive
from servekit.common.digests import digest_path
from servekit.common.errors import UserError
from servekit.common.files import DiskFull, put_in_place, writing
from servekit.common.locks import locked
from servekit.common.project import Project
from servekit.common.stores import Place, find_place, validators_of
from servekit.common.threads import in_daemon_thread

_TIMEOUT_SECONDS = 90
_TIMEOUT_WITH_COPY_SECONDS = 10  # with a cached copy, a start need not wait out a library's retries


def find_archive(
    project: Project, written: str, warn: Callable[[str], None], may_be_stale: bool = False
) -> Path:
    """Return a local path. With `may_be_stale`, a failed download falls back on the cached copy."""
    written, sha256 = _split_checksum(written)
    place = find_place(project, written)
    if place is None:
        path = project.archive_path(written)
        _verify_checksum(path, sha256, str(path))
        return path
    if "://" not in written and not written.lower().endswith(".mar"):
        place = find_place(project, f"{written}.mar") or place
    folder = project.state / "cache"
    endpoint = [place.options.get(key) for key in ("endpoint_url", "account_name")]
    key = sha256 or _short_hash([written, place.url, endpoint])
    with locked(folder / f"{key}.lock"):
        cached = max(folder.glob(f"{key}-*.mar"), key=lambda f: f.stat().st_mtime, default=None)
        if cached and not _is_intact(cached, sha256):
            cached.unlink()
            cached = None
        if cached and sha256:
            return cached
        timeout = _TIMEOUT_WITH_COPY_SECONDS if cached and may_be_stale else _TIMEOUT_SECONDS
        try:
            return _download(place, folder / key, cached, sha256, timeout)
        except UserError as error:
            if not (cached and may_be_stale):
                raise
            warn(f"{error} Using the copy that was fetched before.")
            return cached


def _download(
    place: Place, stem: Path, cached: Path | None, sha256: str | None, timeout: float
) -> Path:
    """Download an archive into the cache, unless the cached copy is current."""
    partial = stem.with_suffix(".part")
    try:
        looking = in_daemon_thread(lambda: _look_up(place))
        if wait([looking], timeout).not_done:
            raise TimeoutError(f"no answer in {timeout} s")
        system, path, facts = looking.result()
        validators = validators_of(facts)
        target = stem.with_name(f"{stem.name}-{_short_hash([validators, facts.get('size')])}.mar")
        if validators and target == cached:
            return target
        with writing(partial):
            system.get_file(path, str(partial))
    except Exception as error:  # each library raises its own
        partial.unlink(missing_ok=True)
        if isinstance(error, UserError | DiskFull):
            raise UserError(str(error)) from None
        raise UserError(
            f"Can't fetch {place.shown}: {place.explain(error)}. Check the name, and the store's "
            "address and credentials."
        ) from None
    try:
        _verify_checksum(partial, sha256, place.shown)
        if not _is_intact(partial, None):
            raise UserError(f"{place.shown} is not a whole model archive. Upload it again.")
        put_in_place(partial, target)
    finally:
        partial.unlink(missing_ok=True)
    for old in set(stem.parent.glob(f"{stem.name}-*.mar")) - {target}:
        old.unlink()
    return target


def _look_up(place: Place) -> tuple[Any, str, dict[str, Any]]:
    system, path = replace(place, options=place.options | {"skip_instance_cache": True}).open()
    return system, path, system.info(path)


def _split_checksum(written: str) -> tuple[str, str | None]:
    found = re.fullmatch(r"(.*?)\s*#sha256=(.*)", written.strip(), re.I)
    if found and not re.fullmatch(r"[0-9a-fA-F]{64}", found[2]):
        raise UserError("After #sha256= come 64 hexadecimal digits, as `sha256sum` prints them.")
    return (found[1], found[2].lower()) if found else (written, None)


def _verify_checksum(path: Path, sha256: str | None, shown: str) -> None:
    if sha256 and (actual := digest_path(path)) != sha256:
        raise UserError(
            f"{shown} has the SHA-256 {actual}, not {sha256}, so it is not used. Upload the right "
            "file, or correct the checksum."
        )


def _is_intact(path: Path, sha256: str | None) -> bool:
    with suppress(UserError):
        _verify_checksum(path, sha256, "")
        return Archive.read(path).is_intact()
    return False


def _short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
