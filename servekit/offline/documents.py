"""Saving the file in a reply, such as a searchable PDF, for `predict` and `batch`."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from servekit.common.digests import digest
from servekit.common.files import replace_file
from servekit.runtime.errors import RequestError
from servekit.runtime.file_reply import DOCUMENT_KEY, FileReply
from servekit.runtime.protocols.replies import Reply, ReplyEncoder

_LONGEST_STEM = 200  # in bytes, which leaves room for a digest, a suffix and a temporary name


@dataclass
class SavingEncoder(ReplyEncoder):
    """Saves a result's file, and replies with its path in place of its content."""

    path: Path

    def encode(self, outcomes: Sequence[Any | RequestError]) -> Reply:
        result: Any = outcomes[0]
        if file := FileReply.within(result):
            save(file.data, self.path)
            result[DOCUMENT_KEY] = {"content_type": file.content_type, "path": str(self.path)}
        return super().encode([result])


def save(data: bytes, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, data)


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
