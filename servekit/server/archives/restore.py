"""Unpacks again the archives of the folders that are its arguments. The supervisor runs this."""

import os
import sys
from pathlib import Path

from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.server.archives.unpacking import unpack
from servekit.server.config.settings import Settings
from servekit.server.staging import source_link


def restore(folders: list[Path], temp: Path) -> bool:
    """Returns whether every folder is back."""
    has_gpu = bool(Settings.read(temp / "config.properties").machine().gpus)
    for folder in folders:
        source = source_link(folder, temp).resolve()
        try:
            if unpack(Project(), source, has_gpu) != folder:
                raise UserError(f"{source} has changed. Deploy it, or restart the server.")
        except UserError as error:
            print(f"{folder} was deleted, and can't be unpacked again: {error}")
    return all(each.exists() for each in folders)


if __name__ == "__main__":
    sys.exit(not restore([Path(each).resolve() for each in sys.argv[1:]], Path(os.environ["TEMP"])))
