"""A batch job's JSON Lines output, which also records the inputs that are done."""

import codecs
import json
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pydantic import BaseModel

from servekit.common.answering import Answer
from servekit.common.errors import UserError
from servekit.common.files import read_text, replace_file, writing
from servekit.common.locks import locked
from servekit.common.versioned import parse_versioned
from servekit.runtime.file_reply import DOCUMENT_KEY
from servekit.runtime.protocols.replies import to_json
from servekit.tasks.page_warnings import PageWarning, warnings_in

_SYNC_SECONDS = 5
_NEEDS_PARSING = re.compile(b'"warnings"|"document"')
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
    with writing(path), ExitStack() as stack:
        file = stack.enter_context(locked(path, busy))
        _check_origin(path, origin)
        output = Output(path, file, stack)
        try:
            yield output
        finally:
            output.sync()


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}.{suffix}")


class Line(NamedTuple):
    """What a job needs to know of a line that it has written."""

    error: str | None = None  # its type
    document: str | None = None  # its path
    warning: PageWarning | None = None  # the first
    warnings: int = 0


_PLAIN_RESULT = Line()


class Output:
    def __init__(self, path: Path, file: BinaryIO, locks: ExitStack) -> None:
        self.path, self._file, self._locks = path, file, locks
        self.lines: dict[str, Line] = {}  # by source
        self.earlier_mtime_ns = path.stat().st_mtime_ns
        self._synced = time.monotonic()
        self._read_and_repair()

    def write(self, answers: Iterable[tuple[str, Answer]]) -> None:
        for name, answer in answers:
            fields = to_json(name), answer.key.encode(), answer.json
            self._file.write(b'{"source":%b,"%b":%b}\n' % fields)
            is_plain = not (answer.is_error or _NEEDS_PARSING.search(answer.json))
            self._mark_done(name, {} if is_plain else {answer.key: json.loads(answer.json)})
        self._file.flush()
        if time.monotonic() > self._synced + _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def remove(self, sources: Collection[str]) -> None:
        """Replace the file, in one step, by a copy without these sources' lines."""
        if not sources:
            return
        path = self.path.resolve()
        copy = self._locks.enter_context(locked(new := path.with_name(f".{path.name}.new")))
        copy.truncate(0)
        self._file.seek(0)
        lines = (line.removeprefix(codecs.BOM_UTF8) for line in self._file)
        copy.writelines(n for n in lines if n.strip() and json.loads(n)["source"] not in sources)
        self._file = copy
        self.sync()
        shutil.copymode(path, new)
        new.replace(path)
        self.lines = {name: each for name, each in self.lines.items() if name not in sources}

    def _mark_done(self, name: str, fields: dict[str, Any]) -> None:
        error = fields["error"].get("type", "Error") if "error" in fields else None
        result, document = fields.get("result"), None
        if isinstance(result, dict) and isinstance(file := result.get(DOCUMENT_KEY), dict):
            document = file.get("path")
        warnings = warnings_in(result)
        line = Line(error, document, next(iter(warnings), None), len(warnings))
        self.lines[name] = _PLAIN_RESULT if line == _PLAIN_RESULT else line  # to save memory

    def _read_and_repair(self) -> None:
        """Read the earlier results, and remove a last line that an interruption cut short."""
        self._file.seek(0)
        start, torn, line = 0, None, b"\n"
        for number, line in enumerate(self._file, 1):
            if text := line.removeprefix(codecs.BOM_UTF8).strip():
                if torn:
                    raise UserError(
                        f"{self.path}, line {torn[0]}: not a result. Remove that line, and its "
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
    meta = beside(path, "meta")
    if path.stat().st_size == 0:
        written = origin.model_dump_json(indent=2, exclude_none=True).encode()
        if not (meta.exists() and meta.read_bytes() == written):  # another job's files are not ours
            beside(path, "documents").unlink(missing_ok=True)
        beside(path, "inputs").unlink(missing_ok=True)
        replace_file(meta, written)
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
