"""A project's deploy history, with a copy of each archive for restarts and rollbacks."""

import shutil
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.files import put_in_place, replace_file, writing
from servekit.common.project import Project
from servekit.common.versioned import parse_versioned

_KEPT_VERSIONS = 6


class Version(BaseModel):
    version: str
    digest: str  # of the archive as it was given, before any change of version


class ModelHistory(BaseModel):
    versions: list[Version]  # the default is the last
    outlasts_restart: bool = False  # set by the first deploy, even one that fails
    was_added: bool = False  # a deploy added the model, so `serve` loads it without being told to
    is_rolling_back: bool = False


class _Saved(BaseModel):
    format: int = 3
    models: dict[str, ModelHistory] = {}
    undeployed: set[str] = set()  # since format 2
    candidates: dict[str, str] = {}  # since format 3


class History:
    def __init__(self, project: Project) -> None:
        self._folder = project.state / "deployed"
        self._file = self._folder / "history.json"
        saved = self._read() if self._file.exists() else _Saved()
        self.models, self.undeployed = saved.models, saved.undeployed
        # By model, the version that a deploy has begun to load and has not yet made the default.
        self.candidates = saved.candidates

    def path(self, name: str, version: Version) -> Path:
        return self._path(name, version.digest)

    def archive(self, name: str, version: Version) -> Archive:
        path = self._path(name, version.digest)
        if not path.is_file():
            raise UserError(
                f"{path}, the copy of {name} {version.version}, is gone. Deploy that archive "
                "again, or start with `servekit serve --forget-deploys`."
            )
        return Archive.read(path)

    def keep(self, source: Path) -> tuple[Archive, Version]:
        """Copy an archive into the history. It gets a new version if other content has its own."""
        self._folder.mkdir(parents=True, exist_ok=True)
        Archive.read(source).check_intact()
        with writing(self._folder):
            copy = Archive.read(Path(shutil.copyfile(source, self._folder / "incoming.mar")))
        name, digest = copy.name, copy.digest()
        known = self.models[name].versions if name in self.models else []
        version = next((each.version for each in known if each.digest == digest), None)
        if version is None:
            is_taken = any(each.version == copy.version for each in known)
            version = copy.version if copy.has_plain_version() and not is_taken else digest[:12]
        if version != copy.version:
            copy = copy.with_version(version, self._folder / "renamed.mar")
        kept = put_in_place(copy.path, self._path(name, digest))
        return Archive.read(kept), Version(version=version, digest=digest)

    def has_copy(self, archive: Archive) -> bool:
        """Whether an earlier start kept this very archive, which spares copying a fleet again."""
        with suppress(UserError, OSError):
            copy = Archive.read(self._path(archive.name, archive.digest()))
            return copy.version == archive.version
        return False

    def make_current(self, name: str, version: Version, is_new: bool) -> None:
        """Record a model's default version. `is_new` means that the server lacked the model."""
        model = self.models.setdefault(name, ModelHistory(versions=[]))
        model.was_added |= is_new
        self.undeployed.discard(name)
        self.candidates.pop(name, None)
        others = [each for each in model.versions if each != version]
        model.versions = [*others, version][-_KEPT_VERSIONS:]
        model.outlasts_restart, model.is_rolling_back = True, False
        self.save()

    def example_file(self, name: str) -> Path:
        """The file that keeps the last --example, for archives that hold no example."""
        return self._folder / f"{name}.example"

    def save(self) -> None:
        if self.models or self.undeployed or self.candidates or self._file.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            saved = _Saved(
                models=self.models, undeployed=self.undeployed, candidates=self.candidates
            )
            replace_file(self._file, saved.model_dump_json(indent=2).encode())

    def remove_unlisted_copies(self) -> None:
        """Delete the archives and examples that the history no longer lists."""
        listed = {
            self._path(name, each.digest)
            for name, model in self.models.items()
            for each in model.versions
        }
        listed |= {self.example_file(name) for name in self.models}
        for path in {*self._folder.glob("*.mar"), *self._folder.glob("*.example")} - listed:
            path.unlink()

    def _path(self, name: str, digest: str) -> Path:
        return self._folder / f"{name}-{digest[:16]}.mar"

    def _read(self) -> _Saved:
        return parse_versioned(
            _Saved,
            self._file.read_bytes(),
            self._file,
            kind="history",
            if_newer="Upgrade servekit.",
            if_damaged="is damaged. Remove it, and the server starts from model_store/ again.",
        )
