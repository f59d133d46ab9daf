"""Saving the file in a reply, such as a searchable PDF, for `predict` and `batch`."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path, PurePosixPath
from typing import Any

from servekit.common.digests import digest, digest_path
from servekit.common.files import replace_file
from servekit.offline.ledger import append_entries, read_entries
from servekit.runtime.errors import RequestError
from servekit.runtime.file_reply import DOCUMENT_KEY, FileReply
from servekit.runtime.protocols.replies import Reply, ReplyEncoder

_LONGEST_STEM = 200  # in bytes, which leaves room for a digest, a suffix and a temporary name


@dataclass(frozen=True)
class Saver:
    """Saves the files that are made from one input. It replaces only a file that it wrote for
    that input, and that has not changed since."""

    ledger: Path
    owner: str  # the input's place
    written: Set[tuple[str, str]]  # by earlier runs: each file's absolute path and its SHA-256

    def save(self, data: bytes, wanted: Path, ending: str = "") -> Path:
        """Return the file's path. If `wanted` is taken, a number goes before its suffix, or before
        the longer `ending`."""
        wanted.parent.mkdir(parents=True, exist_ok=True)
        stem = wanted.name.removesuffix(ending := ending or wanted.suffix)
        numbered = (wanted.with_name(f"{stem}-{number}{ending}") for number in count(2))
        path = next(each for each in chain([wanted], numbered) if self._claim(each))
        entry = {"path": str(path.absolute()), "sha256": hashlib.sha256(data).hexdigest()}
        append_entries(self.ledger, [entry | {"input": self.owner}])
        replace_file(path, data)
        return path

    def has_written(self, path: Path) -> bool:
        return path.is_file() and (str(path.absolute()), digest_path(path)) in self.written

    def _claim(self, path: Path) -> bool:
        try:
            path.touch(exist_ok=False)  # in one step, since shards and other jobs share a folder
        except FileExistsError:
            is_claimed = any(str(path.absolute()) == each for each, _ in self.written)
            # An interrupted run may have left the file empty.
            return self.has_written(path) or (is_claimed and not path.stat().st_size)
        return True


class Savers:
    """Reads the ledger of the files that earlier runs saved."""

    def __init__(self, ledger: Path) -> None:
        self._ledger = ledger
        self._written: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
        for entry in read_entries(ledger):
            self._written[entry["input"]].add((entry["path"], entry["sha256"]))

    def of(self, place: str) -> Saver:
        return Saver(self._ledger, place, self._written.get(place, frozenset()))


@dataclass
class SavingEncoder(ReplyEncoder):
    """Saves a result's file, and replies with its path in place of its content."""

    saver: Saver
    path: Path

    def encode(self, outcomes: Sequence[Any | RequestError]) -> Reply:
        result: Any = outcomes[0]
        if file := FileReply.within(result):
            path = self.saver.save(file.data, self.path)
            result[DOCUMENT_KEY] = {"content_type": file.content_type, "path": str(path)}
        return super().encode([result])


def output_stems(inputs: Mapping[str, str]) -> dict[str, str]:
    """For each input's full name and relative path, a path with no suffix that no other input gets.

    a.png gives `a`. Beside a.jpg it gives `a.png`, and beside another a.png it gains a digest.
    """

    def choices(name: str, relative: str) -> list[str]:
        parts = [part for part in PurePosixPath(relative).parts if part.strip("/.")] or ["input"]
        whole = os.fsdecode(os.fsencode(parts.pop())[:_LONGEST_STEM])
        stem = PurePosixPath(whole).stem
        return ["/".join([*parts, each]) for each in (stem, whole, f"{whole}-{digest(name)[:12]}")]

    every = {name: choices(name, relative) for name, relative in inputs.items()}
    wanted = Counter(each for own in every.values() for each in {stem.lower() for stem in own})
    return {name: next(e for e in own if wanted[e.lower()] == 1) for name, own in every.items()}
