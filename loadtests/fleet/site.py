"""The benchmark's project folder: its archives, its requests, and servekit's servers in it."""

import copy
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import servekit
from loadtests.copies import copy_as, own_weights, requests_for
from loadtests.drills.client import Request
from loadtests.private_project import PrivateProject
from servekit.bench.load.payloads import make_payloads
from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.common.terminal import progress
from servekit.server.process import Server
from servekit.supervisor.budget import Budget

_SURE = 0.97
_MOST_WITH_FALLBACK = 200  # beyond this, the fp32 weights that never run would fill a disk


class Started(NamedTuple):
    server: Server
    seconds: float  # from the command's start until it returned, ready

    @property
    def url(self) -> str:
        return f"{self.server.state.inference_url}/predictions/"


class Site:
    def __init__(
        self, source: Project, archive: Archive, images: Sequence[bytes], count: int, memory: str
    ) -> None:
        self.memory, self.budget_mib = memory, Budget.of(memory).size / 2**20
        self.folder = source.state.resolve() / "fleet-benchmark"
        self.names = [f"m{number:04}" for number in range(count)]
        self._make_copies(source, archive)
        self.originals = _requests(archive, images)
        self.requests = {name: requests_for(name, self.originals) for name in self.names}

    def _make_copies(self, source: Project, archive: Archive) -> None:
        self.archive, root = archive, self.folder / f"{archive.name}-{archive.version}"
        self.project = PrivateProject.like(source, root)
        self.paths = {name: self.copy(name) for name in progress(self.names, "Making archives")}

    def of_release(self, checkout: Path) -> "Site":
        """The same fleet, as another checkout of servekit has built its model and serves it."""
        other = copy.copy(self)
        archive = Archive.read(Project(checkout).archive_path(self.archive.name))
        other._make_copies(self.project, archive)
        other.project = replace(other.project, checkout=checkout.resolve())
        return other

    def copy(self, name: str, **record: object) -> Path:
        seed, has_fallback = zlib.crc32(name.encode()), len(self.names) <= _MOST_WITH_FALLBACK
        files = partial(own_weights, self.archive, seed, has_fallback)
        return copy_as(self.archive, name, self.project.store, files, **record)

    def beside(self) -> "Site":
        """The same archives in another project, for a second server."""
        other = copy.copy(self)
        other.project = PrivateProject.like(self.project, self.folder / "beside")
        return other

    @contextmanager
    def serving(self, archives: Sequence[Path]) -> Iterator[Started]:
        try:
            seconds = self.run("serve", "--detach", "--memory", self.memory, *archives)
            yield Started(Server.running(self.project), seconds)
        finally:
            if server := Server.find(self.project):
                server.stop(seconds=0)

    def run(self, *arguments: str | Path) -> float:
        """Run a servekit command, and return its seconds."""
        began = time.monotonic()
        if (done := self.project.run(*arguments)).returncode:
            raise UserError(f"servekit {arguments[0]} failed: {done.stderr}")
        return time.monotonic() - began


def _requests(archive: Archive, images: Sequence[bytes]) -> list[Request]:
    """The expected replies come from the archive alone, with no server. Only the images that it is
    sure of are used, since its copies' weights differ a little."""
    with servekit.load(archive.path) as model:
        replies = [model.predict(image) for image in images]
    payloads = make_payloads(list(images), files=1)
    pairs = zip(payloads, replies, strict=True)
    if sure := [Request(a, (b,)) for a, b in pairs if b["predictions"][0]["score"] > _SURE]:
        return sure
    raise UserError(f"{archive.name} scores none of the images over {_SURE}. Give other --images.")
