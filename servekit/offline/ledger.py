"""A file of JSON lines that several processes append to, and that survives any interruption."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from servekit.common.errors import UserError
from servekit.common.files import writing
from servekit.runtime.types import Json

_FORMAT = 1


def append_entries(path: Path, entries: Iterable[Json]) -> None:
    # Each line starts with its line end, in case the last one was cut short.
    if lines := "".join(f"\n{json.dumps({'format': _FORMAT} | each)}" for each in entries):
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing(path), path.open("ab") as file:
            file.write(lines.encode())


def read_entries(path: Path) -> Iterator[Json]:
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                entry = json.loads(line)
            except ValueError:  # empty, or cut short
                continue
            if entry["format"] > _FORMAT:
                raise UserError(f"{path} has format {entry['format']}. Upgrade servekit.")
            yield entry
