"""The files that a server left out when it unpacked an archive, and their extraction on demand.

A server leaves files out only if the archive's runtime has this module, so it keeps its name.
"""

import os
import shutil
import zipfile
from pathlib import Path
from typing import Literal

from filelock import lock_descriptor
from pydantic import BaseModel

from servekit.runtime.record import NETWORKS_DIR

LIST_FILE = ".left-out.json"
ARCHIVE_LINK = ".archive"  # a hard link, which outlives a rebuild or removal of the .mar


class LeftOut(BaseModel):
    format: Literal[1] = 1
    checksums: dict[str, int]  # each file's CRC-32, by its name in the archive


def restore(path: Path) -> None:
    """Extract whatever was left out of `path`, which is a network's folder or a file in one."""
    network = path if path.is_dir() else path.parent
    folder = network.parent.parent
    if network.parent.name != NETWORKS_DIR or not (folder / LIST_FILE).exists():
        return
    with (folder / LIST_FILE).open("rb") as listing:
        lock_descriptor(listing.fileno())  # several workers may need the same file at once
        for name, checksum in LeftOut.model_validate_json(listing.read()).checksums.items():
            if (folder / name).is_relative_to(path) and not (folder / name).exists():
                _extract(folder, name, checksum)


def _extract(folder: Path, name: str, checksum: int) -> None:
    partial = folder / ".partial"
    try:
        with zipfile.ZipFile(folder / ARCHIVE_LINK) as mar:
            if checksum != mar.getinfo(name).CRC:
                raise zipfile.BadZipFile("the archive was overwritten")
            with mar.open(name) as source, partial.open("wb") as copy:
                shutil.copyfileobj(source, copy)
                copy.flush()
                os.fsync(copy.fileno())
        partial.replace(folder / name)
    except (zipfile.BadZipFile, KeyError, OSError) as error:
        partial.unlink(missing_ok=True)
        raise RuntimeError(
            f"Can't extract {name} from the archive that was unpacked into {folder}: {error}. "
            "Deploy the archive again, or restart the server."
        ) from None
