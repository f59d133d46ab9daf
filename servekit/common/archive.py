"""Reading a .mar, built by servekit or not, without running any of its code."""

import hashlib
import json
import re
import shutil
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from servekit.common.errors import UserError
from servekit.common.files import writing
from servekit.runtime.record import EXAMPLE_FILE, LABELS_FILE, RECORD_FILE, Record, parse_record
from servekit.runtime.types import Json

MANIFEST_FILE = "MAR-INF/MANIFEST.json"
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]*"  # what TorchServe takes as a model's name
# zipfile raises RuntimeError for a password or an unknown compression.
_UNREADABLE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,
    KeyError,
    TypeError,
    ValueError,
)


@dataclass(frozen=True)
class Archive:
    path: Path
    name: str
    version: str
    record: Record | None  # None for an archive built elsewhere
    built_as: str | None = None  # the original version, if a deploy has given it another

    @classmethod
    def read(cls, path: Path) -> "Archive":
        with _opened(path) as mar:
            model = json.loads(mar.read(MANIFEST_FILE))["model"]
            if not re.fullmatch(NAME_PATTERN, model["modelName"]):
                raise ValueError(f"{model['modelName']!r} is not a model's name")
            ours = RECORD_FILE in mar.namelist()
            record = parse_record(mar.read(RECORD_FILE)) if ours else None
            version = str(model.get("modelVersion") or "1.0")
            return cls(path, model["modelName"], version, record, model.get("builtAsVersion"))

    def manifest(self) -> Json:
        with _opened(self.path) as mar:
            return dict(json.loads(mar.read(MANIFEST_FILE)))

    def example(self) -> bytes | None:
        if self.record is None:
            return None
        with _opened(self.path) as mar:
            return mar.read(EXAMPLE_FILE)

    def labels(self) -> list[str]:
        with _opened(self.path) as mar:
            files = [name for name in mar.namelist() if name.endswith(f"/{LABELS_FILE}")]
            return mar.read(files[0]).decode("utf-8-sig").splitlines() if files else []

    def is_intact(self) -> bool:
        with _opened(self.path) as mar:
            return mar.testzip() is None

    def check_intact(self) -> None:
        if not self.is_intact():
            raise UserError(f"{self.path} is damaged. Build or copy it again.")

    def checksums(self) -> dict[str, int]:
        """The CRC-32 of each file, by name."""
        with _opened(self.path) as mar:
            return {each.filename: each.CRC for each in mar.infolist()}

    def sizes(self) -> dict[str, int]:
        with _opened(self.path) as mar:
            return {each.filename: each.file_size for each in mar.infolist()}

    def digest(self) -> str:
        """A digest of the archive's content, whenever and however it was zipped."""
        with _opened(self.path) as mar:
            model = json.loads(mar.read(MANIFEST_FILE))["model"]
            files = [e for e in mar.infolist() if e.filename != MANIFEST_FILE and not e.is_dir()]
        facts = [model, sorted((each.filename, each.file_size, each.CRC) for each in files)]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    def has_plain_version(self) -> bool:
        """Whether the version can be part of a URL. TorchServe reserves `all`."""
        return bool(re.fullmatch(NAME_PATTERN, self.version)) and self.version != "all"

    def with_version(self, version: str, path: Path) -> "Archive":
        with _opened(self.path) as mar:
            manifest = json.loads(mar.read(MANIFEST_FILE))
            manifest["model"] |= {"modelVersion": version, "builtAsVersion": self.version}
            changed = {MANIFEST_FILE: json.dumps(manifest)}
            if self.record:
                fields = json.loads(mar.read(RECORD_FILE)) | {"version": version}
                changed[RECORD_FILE] = json.dumps(fields, indent=2)
        return self.copy_with(changed, path)

    def extract(self, folder: Path, prefix: str = "", skip: Collection[str] = ()) -> None:
        with _opened(self.path) as mar:
            names = [n for n in mar.namelist() if n.startswith(prefix) and n not in skip]
            for name in names:
                if name.startswith("/") or ".." in PurePosixPath(name).parts:
                    raise UserError(f"{self.path} has an entry that points outside it: {name!r}.")
            with writing(folder):
                mar.extractall(folder, names)

    def copy_with(self, changed: Mapping[str, str | bytes], path: Path) -> "Archive":
        """Copy the archive to `path`. `changed` gives the new content of some files, by name."""
        with writing(path), _opened(self.path) as old, zipfile.ZipFile(path, "w") as new:
            for name, text in changed.items():
                new.writestr(name, text)
            for entry in old.infolist():
                if entry.filename not in changed and not entry.is_dir():
                    large = entry.file_size > zipfile.ZIP64_LIMIT
                    with (
                        old.open(entry) as source,
                        new.open(entry.filename, "w", force_zip64=large) as copy,
                    ):
                        shutil.copyfileobj(source, copy)
        return Archive.read(path)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as mar:
            yield mar
    except _UNREADABLE as error:
        raise UserError(
            f"{path} can't be read as a model archive: {error}. Build or copy it again."
        ) from None
