"""Choosing the archives that a server starts with, and the one that a name means elsewhere."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.common.stores import find_place, read_stores
from servekit.server.archives.downloads import find_archive
from servekit.server.archives.history import History, ModelHistory, Version
from servekit.server.process import Server


class Selection:
    """A deployed version overrides the archive named on the command line, since that file may be a
    build that failed its deploy or was rolled back."""

    def __init__(
        self,
        project: Project,
        models: Sequence[str],
        forget_deploys: bool,
        warn: Callable[[str], None],
    ) -> None:
        self._project, self._warn = project, warn
        self.unreadable: dict[str, str] = {}  # errors, by the name or path given
        self._history = History(project)
        self._history.models = {
            name: model
            for name, model in self._history.models.items()
            if model.outlasts_restart and not forget_deploys
        }
        if forget_deploys:
            self._history.undeployed.clear()
        deployed = self._history.models
        found: dict[str, Archive] = {}
        read = [self._read(model, is_named=bool(models)) for model in models or self._all_models()]
        for archive in filter(None, read):
            other = found.setdefault(archive.name, archive)
            if other.path != archive.path and archive.name not in deployed:
                raise UserError(
                    f"{other.path} and {archive.path} both hold {archive.name}. Serve one."
                )
        for name, model in deployed.items():
            if name in found or model.was_added or not models:
                try:
                    found[name] = self._deployed(name, found.pop(name, None))
                except UserError as error:
                    self.unreadable[str(self._history.path(name, model.versions[-1]))] = str(error)
        if gone := sorted(self._history.undeployed & found.keys()):
            found = {name: each for name, each in found.items() if name not in gone}
            note = (
                f"Undeployed, so not served: {', '.join(gone)}. Use `deploy` or --forget-deploys."
            )
            if not found:
                raise UserError(note)
            warn(note)
        if not found:
            none = f"There are no archives in {project.store}/. Run `servekit archive`."
            raise UserError("\n".join(self.unreadable.values()) or none)
        self.archives = list(found.values())

    def commit(self, allows_deploy: bool, unserved: Collection[str] = ()) -> None:
        """Update the history once the server is ready. A failed start must not change it."""
        history = self._history
        history.candidates.clear()
        for archive in (each for each in self.archives if str(each.path) not in unserved):
            if archive.name in history.models:
                history.models[archive.name].is_rolling_back = False
            elif allows_deploy:  # its file may be rebuilt before a rollback needs it
                history.models[archive.name] = ModelHistory(versions=[self._keep(archive)])
                history.example_file(archive.name).unlink(missing_ok=True)  # of a forgotten deploy
        history.save()
        history.remove_unlisted_copies()

    def _keep(self, archive: Archive) -> Version:
        if self._history.has_copy(archive):
            return Version(version=archive.version, digest=archive.digest())
        kept, version = self._history.keep(archive.path)
        if (kept.built_as or kept.version) != archive.version:
            raise UserError(f"{archive.path} changed while it was loading. Start again.")
        return version

    def _all_models(self) -> list[str]:
        stores = read_stores(self._project)
        listed = [f"{name}:{each}" for name, store in stores.items() for each in store.archives]
        return [*map(str, self._project.archive_paths()), *listed]

    def _read(self, model: str, is_named: bool) -> Archive | None:
        path = None
        try:
            path = find_archive(self._project, model, self._warn, may_be_stale=True)
            return Archive.read(path)
        except UserError as error:
            name = Path(model.partition("#")[0].rpartition(":")[2]).name.removesuffix(".mar")
            if name in self._history.models:
                if model != name:  # else there never was a file of that name
                    self._warn(f"{error} Serving {name} as it was deployed.")
                return self._deployed(name, None)
            if is_named and not (path or find_place(self._project, model)):
                raise  # a misspelt name
            self.unreadable[model] = str(error)
            return None

    def _deployed(self, name: str, named: Archive | None) -> Archive:
        current = self._history.models[name].versions[-1]
        archive = self._history.archive(name, current)
        if named and named.path != archive.path and named.digest() != current.digest:
            self._warn(
                f"{name} is served as it was deployed (version {current.version}), and "
                f"{named.path} differs. Deploy that, or start with --forget-deploys."
            )
        return archive


def archive_to_run(
    project: Project, model: str, warn: Callable[[str], None], may_differ: bool = False
) -> Archive:
    """Find an archive to run outside the server. A name means the version that is served.

    If the running server's version has been built over, that is an error, or with `may_differ` a
    warning.
    """
    history, built = History(project), project.store / f"{model}.mar"
    deployed = history.models.get(model)
    server = Server.find(project)
    served = server.state.models.get(model) if server and server.is_alive() else None
    if deployed and (deployed.outlasts_restart or served):
        archive = history.archive(model, current := deployed.versions[-1])
        if built.is_file() and Archive.read(built).digest() != current.digest:
            warn(
                f"{model} means its served version, {current.version}. To run the one in "
                f"{project.store}/, give {built}."
            )
        return archive
    if served and served.path.is_file() and Archive.read(served.path).version == served.version:
        return Archive.read(served.path)
    archive = Archive.read(find_archive(project, model, warn, may_be_stale=True))
    if served and served.version != archive.version:
        problem = f"The server runs {model} {served.version}, and {built} is {archive.version}."
        if not may_differ:
            raise UserError(f"{problem} Restart the server, or give {built} to run that file.")
        warn(f"{problem} Running that file.")
    return archive
