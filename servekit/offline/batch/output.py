"""A batch job's JSON Lines output, which also records the inputs that are done."""

import codecs
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import BaseModel

from servekit.common.answering import Answer
from servekit.common.errors import UserError
from servekit.common.files import read_text, replace_file, writing
from servekit.common.locks import locked
from servekit.common.versioned import parse_versioned
from servekit.offline.batch.sources import identity
from servekit.runtime.protocols.replies import to_json
from servekit.tasks.page_warnings import PageWarning, warnings_in

_SYNC_SECONDS = 5
_FIX = "Give another --out, or remove that file to start again."


class Origin(BaseModel):
    """The model and options that produced the results, saved beside them as FILE.meta."""

    format: int = 1
    model: str
    version: str
    options: dict[str, Any]
    documents: str | None = None  # the folder for each input's own file

    def __str__(self) -> str:
        options = ", ".join(f"{name}={value}" for name, value in self.options.items())
        folder = f" and --documents {self.documents}" if self.documents else ""
        return f"{self.model} version {self.version} with {options or 'no options'}{folder}"


@contextmanager
def open_output(path: Path, origin: Origin) -> Iterator["Output"]:
    """Lock an output file, new or half done, and read the results that it already holds."""
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a file. Give --out a file, such as results.jsonl.")
    busy = f"Another batch is writing {path}. Give each its own --out."
    with writing(path), locked(path, busy) as file:
        _check_origin(path, origin)
        try:
            yield Output(path, file)
        finally:
            file.flush()
            os.fsync(file.fileno())


class Output:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self.done: dict[str, str | None] = {}  # by identity, the type of its error if it has one
        self.warned: dict[str, tuple[PageWarning, int]] = {}  # the first warning, and the count
        self._synced = time.monotonic()
        self._read_and_repair()

    def write(self, answers: Iterable[tuple[str, Answer]]) -> None:
        for name, answer in answers:
            fields = to_json(name), answer.key.encode(), answer.json
            self._file.write(b'{"source":%b,"%b":%b}\n' % fields)
            is_plain = not answer.is_error and b'"warnings"' not in answer.json  # needs no parsing
            self._mark_done(name, {} if is_plain else {answer.key: json.loads(answer.json)})
        self._file.flush()
        if time.monotonic() > self._synced + _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def _mark_done(self, name: str, fields: dict[str, Any]) -> None:
        self.done[identity(name)] = (
            fields["error"].get("type", "Error") if "error" in fields else None
        )
        if warnings := warnings_in(fields.get("result")):
            self.warned[identity(name)] = warnings[0], len(warnings)

    def _read_and_repair(self) -> None:
        """Read the earlier results, and remove a last line that an interruption cut short."""
        self._file.seek(0)
        start, torn, line = 0, None, b"\n"
        for number, line in enumerate(self._file, 1):
            if text := line.removeprefix(codecs.BOM_UTF8).strip():
                if torn:
                    raise UserError(
                        f"{self._path}, line {torn[0]}: not a result. Remove that line, and its "
                        "input is done again."
                    )
                try:
                    fields = json.loads(text)
                    self._mark_done(fields["source"], fields)
                except (ValueError, LookupError, TypeError, AttributeError):
                    torn = number, start
            start += len(line)
        if torn:
            self._file.truncate(torn[1])
        elif not line.endswith(b"\n"):
            self._file.write(b"\n")


def _check_origin(path: Path, origin: Origin) -> None:
    """Save the origin of an empty output. Refuse to add to the results of a different origin."""
    meta = path.with_name(f"{path.name}.meta")
    if path.stat().st_size == 0:
        replace_file(meta, origin.model_dump_json(indent=2, exclude_none=True).encode())
        return
    if not meta.exists():
        raise UserError(f"{path} has no {meta.name} to say which model wrote it. {_FIX}")
    saved = parse_versioned(
        Origin,
        read_text(meta),
        meta,
        kind="batch",
        if_newer="Upgrade servekit.",
        if_damaged=f"is damaged, so {path.name} can't be resumed. {_FIX}",
    )
    if saved != origin:
        raise UserError(f"{path} holds results of {saved}, and this is {origin}. {_FIX}")
