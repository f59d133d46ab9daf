"""Unpacks each archive once, into a folder that TorchServe loads as a model directory."""

import os
import shutil
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Literal

from pydantic import BaseModel

from servekit.common.archive import Archive
from servekit.common.digests import digest
from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.runtime import left_out
from servekit.runtime.record import NETWORKS_DIR, ONNX_FILE, ONNX_WEIGHTS_FILE

_INDEX_DIR = ".index"
_DIGEST_LENGTH = 32
_RESTORING_MODULE = f"{left_out.__name__.replace('.', '/')}.py"

Stamp = tuple[int, int, int, int]  # a file's size, mtime, ctime and inode


class _IndexEntry(BaseModel):
    """An archive that passed its check, and the folder that it was unpacked into."""

    format: Literal[1] = 1
    source: Path
    stamp: Stamp
    digest: str

    def is_current(self) -> bool:
        return self.source.is_file() and _stamp(self.source) == self.stamp


def unpack(project: Project, archive: Path, has_gpu: bool) -> Path:
    """Return the absolute path of the archive's folder, and unpack the archive if it has none."""
    try:
        parent, source = _parent(project), archive.resolve()
        index = parent / _INDEX_DIR / f"{digest([source, has_gpu])}.json"
        known = _read_entry(index)
        if known and known.is_current() and (parent / known.digest).is_dir():
            return parent / known.digest
        index.parent.mkdir(parents=True, exist_ok=True)
        entry = _check_and_unpack(Archive.read(archive), parent, has_gpu)
        index.write_text(entry.model_dump_json())  # a torn entry only costs another check
        return parent / entry.digest
    except OSError as error:
        raise UserError(f"Can't unpack {archive}: {error}.") from None


def prune(project: Project, in_use: Collection[Path]) -> None:
    """Delete the folders whose archives have changed or gone. Nothing may unpack meanwhile."""
    parent, kept = _parent(project), {_INDEX_DIR, *(folder.name for folder in in_use)}
    for index in (parent / _INDEX_DIR).glob("*.json"):
        if (entry := _read_entry(index)) and entry.is_current():
            kept.add(entry.digest)
        else:
            index.unlink()
    for folder in [each for each in parent.glob("*") if each.name not in kept]:
        # It is renamed first, so that a partly deleted folder is never served.
        shutil.rmtree(folder.rename(_hidden(parent / "old")), ignore_errors=True)


def _check_and_unpack(archive: Archive, parent: Path, has_gpu: bool) -> _IndexEntry:
    stamp = _stamp(archive.path)
    archive.check_intact()
    checksums = archive.checksums()
    unused = {name: checksums[name] for name in _unused_files(archive, checksums, has_gpu)}
    folder = parent / digest([archive.digest(), sorted(unused)])[:_DIGEST_LENGTH]
    new = _hidden(folder)
    try:
        if not folder.is_dir():
            _write(archive, new, unused)
        elif (folder / left_out.ARCHIVE_LINK).exists():
            _renew_link(archive, folder, new, unused)
        checked = _stamp(archive.path)
        # A new link changes the ctime, and nothing else.
        if (checked[:2], checked[3]) != (stamp[:2], stamp[3]):
            raise UserError(f"{archive.path} changed while it was being unpacked. Try again.")
        _publish(new, folder)
    finally:
        shutil.rmtree(new, ignore_errors=True)
    return _IndexEntry(source=archive.path.resolve(), stamp=checked, digest=folder.name)


def _unused_files(archive: Archive, names: Collection[str], has_gpu: bool) -> list[str]:
    """Return the graphs that this machine runs only if a network falls back to them."""
    record = archive.record
    if record is None or _RESTORING_MODULE not in names or (has_gpu and record.device != "cpu"):
        return []
    unused = []
    for name, network in record.networks.items():
        graphs = {file for variant in network.variants for file in variant.files}
        graphs = graphs - set(network.tuned.files) | {ONNX_FILE, ONNX_WEIGHTS_FILE}
        unused += [str(PurePosixPath(NETWORKS_DIR, name, graph)) for graph in graphs]
    return [name for name in unused if name in names]


def _write(archive: Archive, folder: Path, unused: dict[str, int]) -> None:
    folder.mkdir()
    if unused and _link(archive, folder):
        listing = left_out.LeftOut(checksums=unused)
        (folder / left_out.LIST_FILE).write_text(listing.model_dump_json())
        archive.extract(folder, skip=unused)
    else:
        archive.extract(folder)
    _sync(folder)


def _renew_link(archive: Archive, folder: Path, new: Path, unused: Collection[str]) -> None:
    """Stage a link to this copy of the archive, as the linked copy may have been overwritten."""
    if not archive.path.samefile(folder / left_out.ARCHIVE_LINK):
        new.mkdir()
        if not _link(archive, new):
            archive.extract(new, prefix=f"{NETWORKS_DIR}/")
            _sync(new)
            for name in unused:
                (new / name).replace(folder / name)


def _link(archive: Archive, folder: Path) -> bool:
    try:
        (folder / left_out.ARCHIVE_LINK).hardlink_to(archive.path.resolve())
    except OSError:  # the archive is on another file system, or is another user's
        return False
    return True


def _publish(new: Path, folder: Path) -> None:
    """Rename `new` to `folder`. If that folder exists, it takes only the link to the archive."""
    try:
        new.rename(folder)
    except OSError:
        if not folder.is_dir():
            raise
        with suppress(FileNotFoundError):
            (new / left_out.ARCHIVE_LINK).replace(folder / left_out.ARCHIVE_LINK)


def _sync(folder: Path) -> None:
    """Nothing checks the files again, so a power cut must not leave them partly written."""
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _parent(project: Project) -> Path:
    return (project.state / "unpacked").resolve()


def _hidden(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}-{uuid.uuid4().hex[:8]}")


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _read_entry(path: Path) -> _IndexEntry | None:
    with suppress(OSError, ValueError):  # missing, torn or of another format
        return _IndexEntry.model_validate_json(path.read_bytes())
    return None
