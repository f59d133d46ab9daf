"""Expanding folders, globs, lists and URLs into a batch job's inputs."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from servekit.common.errors import UserError
from servekit.common.input_files import (
    DOCUMENT_SUFFIXES,
    HIDDEN_PREFIXES,
    files_under,
)
from servekit.common.project import Project
from servekit.common.stores import Place, find_place
from servekit.offline.batch.lists import names_in
from servekit.offline.batch.source import WEB, Source, tag_of
from servekit.runtime.protocols.base64_files import is_file

_INPUT_SUFFIXES = DOCUMENT_SUFFIXES | {""}  # objects in a bucket often have none
_LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", "")


class Listing:
    def __init__(self, project: Project, written: Sequence[str]) -> None:
        self._project = project
        self._others: list[Source] = []
        self.warnings: list[str] = []
        unique: dict[str, Source] = {}
        for each in written:
            place = find_place(project, each)
            found = list(self._remote(place) if place else self._local(each))
            if not found:
                shown = place.shown if place else each
                problem = f"{shown} holds or matches no image. Check the path."
                raise UserError("\n".join([*self.warnings, problem]))
            for source in found:
                unique.setdefault(source.location, source)
        self.sources = list(unique.values())
        others = {each.location: each for each in self._others if each.location not in unique}
        self.skipped = list(others.values())  # a folder's files of other kinds

    def _local(self, written: str) -> Iterator[Source]:
        path = Path(written).expanduser()
        if path.is_dir():
            for file in files_under(path):
                if self._accept(
                    source := Source(str(file), str(file.relative_to(path)), str(file))
                ):
                    yield source
        elif path.exists() and _is_list(path):
            yield from self._listed(path)
        elif path.exists():
            yield Source(str(path), path.name, str(path))
        else:
            root, _ = _split_pattern(str(path))
            for name in sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
                if not Path(name).is_dir():
                    yield Source(name, name.removeprefix(root), name)

    def _listed(self, listing: Path) -> Iterator[Source]:
        for name in names_in(listing, self.warnings.append):
            try:
                place = find_place(self._project, name)
            except UserError:  # such as C:\photos, which is then reported as a missing file
                place = None
            if place:
                yield Source(_name_of(place), place.shown, "", place)
                continue
            path = os.path.expanduser(name)  # noqa: PTH111 (Path's would raise for ~nobody)
            if not os.path.lexists(path) and os.path.lexists(listing.parent / path):
                yield Source(beside := str(listing.parent / path), name, beside)
            else:
                yield Source(name, name, path)

    def _remote(self, place: Place) -> Iterator[Source]:
        system, path = place.open()
        is_web_file = path.startswith(WEB) and not path.endswith("/")
        root, pattern = (path, "") if is_web_file else _split_pattern(path)
        try:
            if not pattern and (is_web_file or system.info(path)["type"] == "file"):
                yield Source(_name_of(place), PurePosixPath(place.shown).name, path, place)
                return
            found = system.glob(path, detail=True) if pattern else system.find(path, detail=True)
        except Exception as error:  # each library raises its own
            raise UserError(f"Can't list {place.shown}: {place.explain(error)}.") from None
        shown = place.shown.removesuffix(pattern)
        shown += "" if shown.endswith(("/", ":")) else "/"
        for name in sorted(name for name, facts in found.items() if facts["type"] != "directory"):
            key = name.removeprefix(root).lstrip("/")
            is_hidden = any(part.startswith(HIDDEN_PREFIXES) for part in key.split("/"))
            facts = found[name]
            size = facts.get("size") or 0  # a web server's listing has none
            source = Source(shown + key, key, name, place, size, tag_of(facts) if size else "")
            if key and not (is_hidden or key.endswith("/")) and (pattern or self._accept(source)):
                yield source

    def _accept(self, source: Source) -> bool:
        """Return whether a folder's file is an input, and list it as skipped if not."""
        if PurePosixPath(source.key).suffix.lower() in _INPUT_SUFFIXES:
            return True
        self._others.append(source)
        return False


def _name_of(place: Place) -> str:
    """A name for the output. A URL's query is hashed: it may be secret, yet identify the file."""
    query = place.url.partition("?")[2] if place.shown.startswith(WEB) else ""
    hashed = hashlib.sha256(query.encode()).hexdigest()[:12]
    return f"{place.shown}?{hashed}" if query else place.shown


def _is_list(path: Path) -> bool:
    if not path.is_file():  # a pipe, such as /dev/stdin
        return path.suffix.lower() not in DOCUMENT_SUFFIXES
    with path.open("rb") as file:
        return path.suffix.lower() in _LIST_SUFFIXES and not is_file(file.read(2048))


def _split_pattern(path: str) -> tuple[str, str]:
    """Split a glob into its leading folders with no wildcard, and the rest."""
    wildcard = re.search(r"[*?[]", path)
    cut = path.rfind("/", 0, wildcard.start()) + 1 if wildcard else len(path)
    return path[:cut], path[cut:]
