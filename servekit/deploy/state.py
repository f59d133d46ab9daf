"""The one owner of a deploy's state.

The history on disk says which version of a model should be served, and which is only being tried.
The server's registry and server.json follow it. A change is saved first and applied after, so the
next deploy or rollback completes one that was interrupted.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.files import replace_file
from servekit.common.locks import locked
from servekit.server.archives.history import History, Version
from servekit.server.archives.unpacking import prune, unpack
from servekit.server.client import Refused
from servekit.server.process import Server
from servekit.server.staging import link_archive

_BUSY = "Another deploy or rollback is running. Wait for it."


class DeployState:
    def __init__(self, server: Server) -> None:
        self._server, self._client = server, server.client
        self._history = History(server.project)
        self._lock_file = server.state.temp / "deploy.lock"

    @contextmanager
    def changing(self) -> Iterator[Self]:
        """Hold the right to change the server's models, and afterwards delete unused files."""
        server = self._server
        if not server.state.allows_deploy:
            raise UserError(
                "This server takes no deploys: it is still starting, or needs a restart with "
                "`servekit serve --allow-deploy`."
            )
        if server.is_stopping():
            raise UserError("The server is stopping. Start it again first.")
        with locked(self._lock_file, _BUSY):
            self._lock_file.write_text(str(os.getpid()))
            self._history = History(server.project)
            try:
                yield self
            finally:
                History(server.project).remove_unlisted_copies()
                if server.is_alive():  # TorchServe links each folder that it has loaded
                    links = (server.state.temp / "models").glob("*/*")
                    prune(server.project, [each.resolve() for each in links if each.is_symlink()])

    def changing_process(self) -> str | None:
        """The process id of the deploy or rollback that is running, if one is."""
        with suppress(UserError), locked(self._lock_file, _BUSY):
            return None
        return self._lock_file.read_text()

    def loaded(self, name: str) -> set[str]:
        described = self._client.versions(name) if self.default(name) else []
        return {each["modelVersion"] for each in described}

    def default(self, name: str) -> str | None:
        try:
            return str(self._client.describe(name)["modelVersion"])
        except Refused as error:
            if error.status != 404:
                raise
        return None

    def candidate(self, name: str) -> str | None:
        return self._history.candidates.get(name)

    def leftovers(self, wanted: Archive) -> list[str]:
        """The loaded versions to remove before `wanted` is loaded, the default last.

        The wanted version stays loaded if it has served before. A model's first version is its
        default at once, so a default may be a killed deploy's untried candidate.
        """
        name, default = wanted.name, self.default(wanted.name)
        model = self._history.models.get(name)
        proven = {wanted.version} & {each.version for each in model.versions} if model else set()
        others = sorted(self.loaded(name) - proven - {default})
        is_untried = name not in self._server.state.models and default not in proven
        return [*others, default] if default and is_untried else others

    def keep(self, source: Path) -> tuple[Archive, Version]:
        """Copy an archive into the history."""
        # First, so that a restart never loads an archive that proves to be damaged.
        self._keep_after_restart(source.stem)
        archive, version = self._history.keep(source)
        self._keep_after_restart(archive.name)
        return archive, version

    def kept_example(self, archive: Archive) -> bytes | None:
        file = self._history.example_file(archive.name)
        return file.read_bytes() if file.exists() and not archive.record else archive.example()

    def earlier(self, name: str) -> Archive:
        """The version that a rollback restores. After an interrupted one, it is the same again."""
        return self._history.archive(name, self._after_rollback(name)[-1])

    def register(self, archive: Archive) -> None:
        """Start loading a version, as a candidate."""
        self._history.candidates[archive.name] = archive.version
        self._history.save()
        settings = self._server.settings()
        # TorchServe looks these up by version, so it misses those of a renamed archive.
        own = settings.of_archive(archive) if archive.built_as else {}
        file = link_archive(archive, self._unpacked(archive), self._server.state.temp)
        self._client.register(file, settings.workers_for(archive), own)

    def unregister(self, name: str, version: str, seconds: float = 0) -> None:
        self._client.unregister(name, version, seconds)
        if self.candidate(name) == version:
            del self._history.candidates[name]
            self._history.save()

    def promote(self, archive: Archive, version: Version, example: bytes | None) -> None:
        is_new = archive.name not in self._server.state.models
        self._history.make_current(archive.name, version, is_new)
        if example:
            replace_file(self._history.example_file(archive.name), example)
        self._make_default(archive)

    @contextmanager
    def restoring(self, archive: Archive) -> Iterator[None]:
        """Make the earlier version the default. The rollback is complete once the block ends."""
        model = self._history.models[archive.name]
        model.versions, model.is_rolling_back = self._after_rollback(archive.name), True
        self._history.candidates.pop(archive.name, None)
        self._history.save()
        self._make_default(archive)
        yield
        model.is_rolling_back = False
        self._history.save()

    @contextmanager
    def removing(self, name: str) -> Iterator[None]:
        """Mark a model as undeployed. The block unregisters its versions."""
        if self.default(name) is None and name not in self._history.undeployed:
            self._server.model(name)  # raises, unless the management API has removed it
        self._history.models.pop(name, None)
        self._history.undeployed.add(name)
        self._history.save()
        yield
        self._server.forget_model(name)

    def _after_rollback(self, name: str) -> list[Version]:
        model = self._history.models[name]
        if versions := model.versions if model.is_rolling_back else model.versions[:-1]:
            return versions
        raise UserError(
            f"{name} has no version before {model.versions[-1].version} to go back to. Deploy the "
            "archive that you want."
        )

    def _make_default(self, archive: Archive) -> None:
        self._client.set_default(archive.name, archive.version)
        self._server.record_default(archive, self._unpacked(archive))

    def _unpacked(self, archive: Archive) -> Path:
        has_gpu = bool(self._server.settings().machine().gpus)
        return unpack(self._server.project, archive.path, has_gpu)

    def _keep_after_restart(self, name: str) -> None:
        """Make a restart serve the model's current version, and not its file in model_store/."""
        if name in self._history.models:
            self._history.models[name].outlasts_restart = True
            self._history.save()
