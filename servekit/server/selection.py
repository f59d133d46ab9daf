"""Which archives a server starts with."""

from collections.abc import Callable, Sequence
from pathlib import Path

from servekit.archive import Archive
from servekit.errors import UserError
from servekit.project import Project
from servekit.server.downloads import find_archive
from servekit.server.history import History, ModelHistory
from servekit.stores import read_stores


class Selection:
    def __init__(
        self,
        project: Project,
        models: Sequence[str],
        forget_deploys: bool,
        warn: Callable[[str], None],
    ) -> None:
        """What was deployed takes the place of what is named: that may be a build that failed its
        deploy, or one that was rolled back."""
        self._project, self._warn = project, warn
        self._history = History(project)
        self._history.models = {
            name: model
            for name, model in self._history.models.items()
            if model.outlasts_restart and not forget_deploys
        }
        deployed = self._history.models
        found: dict[str, Archive] = {}
        for archive in map(self._read, models or self._everything()):
            if (other := found.setdefault(archive.name, archive)).path != archive.path:
                raise UserError(
                    f"{other.path} and {archive.path} both hold {archive.name}. Serve one."
                )
        for name, model in deployed.items():
            if name in found or model.was_added or not models:
                found[name] = self._deployed(name, found.get(name))
        if not found:
            raise UserError(f"There are no archives in {project.store}/. Run `servekit archive`.")
        self.archives = list(found.values())

    def commit(self, allows_deploy: bool) -> list[Archive]:
        """Call it only once no other server runs here. Returns the archives to load."""
        history, archives = self._history, []
        for archive in self.archives:
            if archive.name in history.models:
                history.models[archive.name].is_rolling_back = False
            elif allows_deploy:  # its file may be rebuilt before a rollback needs it
                archive, version = history.keep(archive.path)
                history.models[archive.name] = ModelHistory(versions=[version])
            archives.append(archive)
        history.save()
        history.remove_unlisted_copies()
        return archives

    def _everything(self) -> list[str]:
        stores = read_stores(self._project)
        listed = [f"{name}:{each}" for name, store in stores.items() for each in store.archives]
        return [*map(str, self._project.archive_paths()), *listed]

    def _read(self, model: str) -> Archive:
        try:
            return Archive.read(find_archive(self._project, model, self._warn, may_be_stale=True))
        except UserError:
            name = Path(model.partition("#")[0].rpartition(":")[2]).name.removesuffix(".mar")
            if name not in self._history.models:
                raise
        return self._deployed(name, None)

    def _deployed(self, name: str, named: Archive | None) -> Archive:
        current = self._history.models[name].versions[-1]
        archive = self._history.archive(name, current)
        if named and named.path != archive.path and named.digest() != current.digest:
            self._warn(
                f"{name} is served as it was deployed (version {current.version}), and "
                f"{named.path} differs. Deploy that, or start with --forget-deploys."
            )
        return archive
