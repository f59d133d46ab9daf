"""Replacing a served model without losing a request.

Each step starts from what the server reports, so an interrupted roll-out can be run again.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.deploy.checks import Checks
from servekit.deploy.state import DeployState
from servekit.server.client import Refused, Unreachable
from servekit.server.draining import drain_version
from servekit.server.monitoring.logs import Logs
from servekit.server.monitoring.readiness import failure, wait_for_models
from servekit.server.process import Server

_MAX_WARM_UP_REQUESTS = 64


class Rollout:
    def __init__(self, server: Server, say: Callable[[str], None], drain_seconds: float) -> None:
        self._server = server
        self._client = server.client
        self._state = DeployState(server)
        self._say = say
        self._drain_seconds = drain_seconds

    def deploy(self, source: Path, example: bytes | None, checks: Checks) -> Archive:
        with self._state.changing() as state:
            archive, version = state.keep(source)
            self._prepare(archive, example or state.kept_example(archive), checks)
            state.promote(archive, version, example)
            self._retire_others(archive)
            return archive

    def roll_back(self, name: str) -> Archive:
        with self._state.changing() as state:
            live, candidate = self._server.model(name), state.candidate(name)
            if candidate and candidate in state.loaded(name) - {state.default(name)}:
                self._retire(name, candidate)  # undoes a killed deploy, and goes back no further
                return live
            archive = state.earlier(name)
            self._prepare(archive, archive.example(), checks=None)
            with state.restoring(archive):
                self._retire_others(archive)
            return archive

    def undeploy(self, name: str) -> None:
        with self._state.changing() as state, state.removing(name):
            if default := state.default(name):
                self._say(f"Draining {name}")
                # The front refuses new requests at once, and answers those that it has accepted.
                for version in [*state.loaded(name) - {default}, default]:
                    state.unregister(name, version, self._drain_seconds)

    def _prepare(self, archive: Archive, example: bytes | None, checks: Checks | None) -> None:
        """Load a version and try it, beside the default."""
        state, name, version = self._state, archive.name, archive.version
        for leftover in state.leftovers(archive):
            self._retire(name, leftover)
        if (old := state.default(name)) == version:
            self._say(f"{name} {version} is already the default")
            return
        logs, is_loaded = self._server.logs.from_now(), version in state.loaded(name)
        self._say(f"Loading {name} {version}")
        try:
            if not is_loaded:
                state.register(archive)
            wait_for_models(self._server, [archive], logs)
            self._warm_up(archive, example, logs)
            if checks:
                live = self._server.state.models.get(name)
                live = replace(live, version=old) if live and old else None
                checks.run(self._client, live, archive, example)
        except BaseException as error:
            if not is_loaded:  # else clients may be using it
                with suppress(UserError):  # it may never have been registered
                    state.unregister(name, version)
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

    def _retire_others(self, default: Archive) -> None:
        for version in self._state.loaded(default.name) - {default.version}:
            self._retire(default.name, version)

    def _retire(self, name: str, version: str) -> None:
        """Drain a version, then unregister it."""
        self._say(f"Draining {name} {version}")
        if not drain_version(self._server, name, version, self._drain_seconds):
            raise UserError(
                f"{name} {self._state.default(name)} is the default, but {version} is still busy "
                f"after {self._drain_seconds:g} s, so it stays loaded. Stop the clients that ask "
                "for that version, or raise --grace, and run this again."
            )
        self._state.unregister(name, version)
