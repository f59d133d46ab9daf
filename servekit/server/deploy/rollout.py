"""Replacing a served model without losing a request.

Each step starts from what the server reports, so an interrupted roll-out can be run again.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.files import replace_file
from servekit.common.locks import locked
from servekit.server.client import Refused, Unreachable
from servekit.server.deploy.candidates import candidate_of, noting_candidate
from servekit.server.deploy.checks import Checks
from servekit.server.deploy.draining import drain_version
from servekit.server.deploy.history import History
from servekit.server.fleet.unpacking import prune, unpack
from servekit.server.monitoring.logs import Logs
from servekit.server.monitoring.readiness import failure, wait_for_models
from servekit.server.process import Server, check_manageable
from servekit.server.staging import link_archive

_MAX_WARM_UP_REQUESTS = 64


class Rollout:
    def __init__(self, server: Server, say: Callable[[str], None], drain_seconds: float) -> None:
        self._server = server
        self._client = server.client
        self._say = say
        self._drain_seconds = drain_seconds

    def deploy(self, source: Path, example: bytes | None, checks: Checks) -> Archive:
        with self._locked_history() as history:
            # This comes first, so that a restart never loads an archive that proves to be damaged.
            self._keep_after_restart(history, source.stem)
            archive, version = history.keep(source)
            self._keep_after_restart(history, name := archive.name)
            has_served = name in history.models and version in history.models[name].versions
            is_new, kept = name not in self._server.state.models, history.example_file(name)
            earlier = kept.read_bytes() if kept.exists() and not archive.record else None

            def record() -> None:
                history.make_current(name, version, is_new)
                if example:
                    replace_file(kept, example)

            self._switch(archive, example or earlier, has_served, record, checks)
            return archive

    def roll_back(self, name: str) -> Archive:
        with self._locked_history() as history:
            live, left = self._server.model(name), candidate_of(self._server, name)
            if left and left.version in self._versions(name) - {self._default_version(name)}:
                # Undoing a deploy that was killed before its switch goes back no further.
                with noting_candidate(self._server, name, left.version):
                    self._retire(name, left.version)
                return live
            model = history.models[name]
            # An interrupted rollback is completed, without going back a second version.
            versions = model.versions if model.is_rolling_back else model.versions[:-1]
            if not versions:
                raise UserError(
                    f"{name} has no version before {model.versions[-1].version} to go back to. "
                    "Deploy the archive that you want."
                )

            def record() -> None:
                model.versions, model.is_rolling_back = versions, True
                history.save()

            self._switch(archive := history.archive(name, versions[-1]), None, True, record)
            model.is_rolling_back = False
            history.save()
            return archive

    def undeploy(self, name: str) -> None:
        with self._locked_history() as history:
            default = self._default_version(name)
            if default is None and name not in history.undeployed:
                self._server.model(name)  # raises, unless the management API has removed it
            history.models.pop(name, None)
            history.undeployed.add(name)
            history.save()
            if default:
                self._say(f"Draining {name}")
                # The front refuses new requests at once, and answers those that it has accepted.
                for version in [*self._versions(name) - {default}, default]:
                    self._client.unregister(name, version, self._drain_seconds)
            self._server.forget_model(name)

    def _switch(
        self,
        archive: Archive,
        example: bytes | None,
        has_served: bool,
        record: Callable[[], None],
        checks: Checks | None = None,
    ) -> None:
        """Make `archive` the default. If it has served before, a loaded copy is reused."""
        name, version = archive.name, archive.version
        check_manageable(name, self._server.state.needs_token)
        has_gpu = bool(self._server.settings().machine().gpus)
        folder = unpack(self._server.project, archive.path, has_gpu)
        self._retire_others(name, keep=version if has_served else None)
        default = self._default_version(name)
        if default and name not in self._server.state.models and not has_served:
            # A model's first version is its default at once, and a killed deploy left it untried.
            self._retire(name, default)
            default = None
        if default == version:
            self._say(f"{name} {version} is already the default")
        else:
            with noting_candidate(self._server, name, version):
                self._load(archive, folder, example or archive.example(), checks)
        record()
        self._client.set_default(name, version)
        self._server.record_default(archive, folder)
        self._retire_others(name)

    def _load(
        self, archive: Archive, folder: Path, example: bytes | None, checks: Checks | None
    ) -> None:
        name, version = archive.name, archive.version
        old, logs = self._default_version(name), self._server.logs.from_now()
        is_loaded = version in self._versions(name)
        self._say(f"Loading {name} {version}")
        try:
            if not is_loaded:
                settings = self._server.settings()
                # TorchServe looks these up by version, so it misses those of a renamed archive.
                own = settings.of_archive(archive) if archive.built_as else {}
                file = link_archive(archive, folder, self._server.state.temp)
                self._client.register(file, settings.workers_for(archive), own)
            wait_for_models(self._server, [archive], logs)
            self._warm_up(archive, example, logs)
            if checks:
                live = self._server.state.models.get(name)
                live = replace(live, version=old) if live and old else None
                checks.run(self._client, live, archive, example)
        except BaseException as error:
            if not is_loaded:  # else clients may be using it
                with suppress(UserError):  # it may never have been registered
                    self._client.unregister(name, version)
            if isinstance(error, UserError):
                still = f" {old} is still serving." if old and self._server.is_alive() else ""
                raise UserError(f"{error}\n{name} {version} was not deployed.{still}") from None
            raise

    def _warm_up(self, archive: Archive, example: bytes | None, logs: Logs) -> None:
        if example is None:
            self._say("The archive holds no example, so it is not tested. Give --example FILE.")
            return
        model = f"{archive.name}/{archive.version}"
        described = self._client.describe(model)
        # Send enough requests at once to reach every worker, but no more than the queue holds.
        room = described["jobQueueStatus"]["remainingCapacity"]
        filling = len(described["workers"]) * described["batchSize"]
        count = max(1, min(filling, room, _MAX_WARM_UP_REQUESTS))
        self._say(f"Warming up with {count} {'prediction' if count == 1 else 'predictions'}")
        try:
            with ThreadPoolExecutor(count) as pool:
                list(pool.map(self._client.predict, [model] * count, [example] * count))
        except (Refused, Unreachable) as error:
            problem = f"{archive.name} failed its example request with {error}"
            raise failure(logs, problem, archive) from None

    def _retire_others(self, name: str, keep: str | None = None) -> None:
        for version in self._versions(name) - {self._default_version(name), keep}:
            self._retire(name, version)

    def _retire(self, name: str, version: str) -> None:
        """Drain a version, then unregister it."""
        self._say(f"Draining {name} {version}")
        if not drain_version(self._server, name, version, self._drain_seconds):
            raise UserError(
                f"{name} {self._default_version(name)} is the default, but {version} is still busy "
                f"after {self._drain_seconds:g} s, so it stays loaded. Stop the clients that ask "
                "for that version, or raise --grace, and run this again."
            )
        self._client.unregister(name, version)

    def _versions(self, name: str) -> set[str]:
        described = self._client.versions(name) if self._default_version(name) else []
        return {each["modelVersion"] for each in described}

    def _default_version(self, name: str) -> str | None:
        try:
            return str(self._client.describe(name)["modelVersion"])
        except Refused as error:
            if error.status != 404:
                raise
        return None

    @staticmethod
    def _keep_after_restart(history: History, name: str) -> None:
        """Make a restart serve the model's current version, and not its file in model_store/."""
        if name in history.models:
            history.models[name].outlasts_restart = True
            history.save()

    @contextmanager
    def _locked_history(self) -> Iterator[History]:
        if not self._server.state.allows_deploy:
            raise UserError(
                "This server takes no deploys: it is still starting, or needs a restart with "
                "`servekit serve --allow-deploy`."
            )
        if self._server.is_stopping():
            raise UserError("The server is stopping. Start it again first.")
        busy = "Another deploy or rollback is running. Wait for it."
        with locked(self._server.state.temp / "deploy.lock", busy):
            try:
                yield History(self._server.project)
            finally:
                History(self._server.project).remove_unlisted_copies()
                if self._server.is_alive():
                    self._prune_folders()

    def _prune_folders(self) -> None:
        # TorchServe links each folder that it has loaded into its own.
        links = (self._server.state.temp / "models").glob("*/*")
        prune(self._server.project, in_use=[each.resolve() for each in links if each.is_symlink()])
