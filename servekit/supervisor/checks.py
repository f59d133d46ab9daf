"""The record, in an unpacked archive, that its model has loaded and answered on this machine."""

import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from servekit.common.digests import digest
from servekit.common.hardware import cpu_name
from servekit.runtime.cores import available_cores
from servekit.runtime.types import Json

_FILE = ".servekit-checked.json"


class Check(BaseModel):
    format: Literal[1] = 1
    installation: str
    description: Json | None  # None for an archive built elsewhere
    size: int  # a loaded worker's private memory, in bytes
    peak: int  # and the most that it had while loading
    runtime: str | None = None  # the digest of its runtime, if it may share a process


def read_check(folder: Path) -> Check | None:
    """Return None if the model must be checked, as after any change to the Python packages."""
    with suppress(OSError, ValueError):  # missing, torn or of another format
        check = Check.model_validate_json((folder / _FILE).read_bytes())
        if check.installation == installation():
            return check
    return None


def save_check(folder: Path, check: Check) -> None:
    with suppress(OSError):  # the next start then checks the model again
        (folder / _FILE).write_text(check.model_dump_json())


@cache
def installation() -> str:
    packages = sorted(each.name for each in Path(sysconfig.get_path("purelib")).glob("*-info"))
    return digest([sys.version, packages, cpu_name(), available_cores()])
