"""The list of archives that a server could not read. While the file exists, it is not ready."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from servekit.common.files import replace_file

_FILE = "unserved.json"  # in the JVM's temp folder, where Operations.java looks too


def read_unserved(temp: Path) -> dict[str, str]:
    with suppress(FileNotFoundError):
        return dict(json.loads((temp / _FILE).read_bytes()))
    return {}


def write_unserved(temp: Path, errors: Mapping[str, str]) -> None:
    if errors:
        replace_file(temp / _FILE, json.dumps(dict(errors)).encode())
    else:
        (temp / _FILE).unlink(missing_ok=True)
