"""The folder that a measurement is saved in. No earlier result in it is overwritten."""

import re
from datetime import datetime
from itertools import count
from pathlib import Path

from servekit.common.errors import UserError

REPORT_FILE = "report.html"


def make_folder(out: Path | None, name: str = "") -> Path:
    """Make `out`, or else a new folder in results/. Call this first, so a bad path fails early."""
    if out is None:
        stem = re.sub(r"[^\w.-]+", "-", name) + datetime.now().strftime("-%Y%m%d-%H%M%S")
        out = _unused(Path("results"), stem)
    try:
        out.mkdir(parents=True, exist_ok=True)
        (trial := out / ".writable").touch()
        trial.unlink()
    except OSError as error:
        raise UserError(f"Can't write in {out}: {error.strerror}. Name another --out.") from None
    return out


def set_aside(folder: Path, *names: str) -> None:
    """Move the named files of an earlier test into a subfolder, so that none is overwritten."""
    if earlier := [folder / name for name in names if (folder / name).exists()]:
        (aside := _unused(folder, "earlier")).mkdir()
        for file in earlier:
            file.rename(aside / file.name)


def _unused(parent: Path, stem: str) -> Path:
    paths = (parent / (f"{stem}-{number}" if number > 1 else stem) for number in count(1))
    return next(path for path in paths if not path.exists())
