"""The object that owns a project folder's TorchServe process."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path

import psutil
from pydantic import BaseModel

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.files import replace_file
from servekit.common.locks import locked
from servekit.common.polling import wait_until
from servekit.common.project import Project
from servekit.front.build import front_jar
from servekit.runtime.messages import suggest
from servekit.server.client import Client, Unreachable
from servekit.server.config.settings import Settings
from servekit.server.config.tokens import TOKEN_FILE, Tokens, key_file
from servekit.server.launch import find_java, installed_jar
from servekit.server.monitoring.logs import Logs
from servekit.server.staging import (
    example_path,
    keep_example,
    new_temp_folder,
    spawn,
    unpack_all,
)
from servekit.server.unserved import read_unserved, write_unserved

_STOP_SECONDS = 10
_EXEC_SECONDS = 0.5  # a process has no command line for a moment during exec
_POLL_SECONDS = 0.02
_DEFAULT_RESPONSE_TIMEOUT = 120  # TorchServe's
_QUEUE_SECONDS = 30  # for the wait in the queue, which responseTimeout does not count


class State(BaseModel):
    """The content of .servekit/server.json, with which later commands find the server."""

    pid: int
    root: Path
    temp: Path
    inference_url: str
    management_url: str
    metrics_url: str
    needs_token: bool
    allows_deploy: bool = False  # set once the server is ready
    certificate: Path | None = None
    models: dict[str, Archive]  # default versions as loaded; their files may have changed since


class Server:
    def __init__(self, project: Project, state: State) -> None:
        self.project = project
        self.state = state
        self.logs = Logs(project)

    @classmethod
    def find(cls, project: Project) -> "Server | None":
        """The server that this folder last started and did not stop; it may have died since."""
        try:
            state = State.model_validate_json(_state_file(project).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        # A copy of a project folder must not claim the original's server.
        copied = state.root != project.root.resolve() and state.root.exists()
        return None if copied else cls(project, state)

    @classmethod
    def running(cls, project: Project) -> "Server":
        server = cls.find(project)
        if server is None:
            raise UserError("No server is running from this folder. Start one: `servekit serve`.")
        if not server.is_alive():
            raise UserError("The server has died. See `servekit logs`, then `servekit serve`.")
        return server

    @classmethod
    def start(
        cls,
        project: Project,
        archives: Sequence[Archive],
        settings: Settings,
        check_wanted: Callable[[], None] = lambda: None,
        unreadable: Mapping[str, str] | None = None,
    ) -> "Server":
        """Start the JVM and return at once. readiness.wait_until_ready waits for the models.

        `check_wanted` is called as the archives are unpacked, and may raise to call the start off.
        With `unreadable`, the errors of other archives by name or path, damaged ones are left out.
        """
        with _locked(project):
            if previous := cls.find(project):
                if previous.is_alive():
                    raise UserError(
                        f"This folder's server is already running at {previous.state.inference_url}"
                        ". Run `servekit stop` first."
                    )
                previous._clean_up()
            settings.check_ports()
            front = front_jar(find_java(), installed_jar())
            folders, errors = unpack_all(project, archives, settings, check_wanted)
            errors = dict(unreadable or {}) | errors
            if not folders or (errors and unreadable is None):
                raise UserError("\n".join(errors.values()))
            archives = [each for each in archives if each.name in folders]
            temp = new_temp_folder(project)
            try:
                write_unserved(temp, errors)
                pid = spawn(project, archives, folders, settings, front, temp)
            except BaseException:
                shutil.rmtree(temp)
                raise
            state = State(
                pid=pid,
                root=project.root.resolve(),
                temp=temp,
                inference_url=settings.url("inference"),
                management_url=settings.url("management"),
                metrics_url=settings.url("metrics"),
                needs_token=settings.needs_token,
                certificate=settings.key_pair and Path(settings.properties["certificate_file"]),
                models={archive.name: archive for archive in archives},
            )
            _save(project, state)
            return cls(project, state)

    @cached_property
    def client(self) -> Client:
        return self.new_client(batches=1)

    def new_client(self, batches: int) -> Client:
        """Make a client whose timeout covers this many batches of the slowest model."""
        records = [each.record for each in self.state.models.values() if each.record]
        slowest = max([_DEFAULT_RESPONSE_TIMEOUT, *(each.response_timeout for each in records)])
        state, timeout = self.state, batches * slowest + _QUEUE_SECONDS
        urls = state.inference_url, state.management_url
        return Client(*urls, self.token, timeout, state.metrics_url, state.certificate)

    def settings(self) -> Settings:
        """The settings that the JVM was started with."""
        return Settings.read(self.state.temp / "config.properties")

    def token(self, api: str) -> str | None:
        if not self.state.needs_token:
            return None
        try:
            tokens = Tokens.read(self.state.temp / TOKEN_FILE)
        except OSError as error:
            raise Unreachable(f"Can't read the server's tokens: {error}") from None
        return (tokens.management if api == "management" else tokens.inference)[0]

    def unserved(self) -> dict[str, str]:
        """The errors of the archives that could not be read, by the name or path given."""
        return read_unserved(self.state.temp)

    def model(self, name: str) -> Archive:
        if name not in self.state.models:
            raise UserError(f"The server has no model {name!r}. {suggest(name, self.state.models)}")
        return self.state.models[name]

    def example_file(self, name: str) -> Path | None:
        """A model's example request, or None for an archive built elsewhere."""
        path = example_path(self.state.temp, name)
        return path if path.exists() else None

    def record_default(self, archive: Archive, folder: Path) -> None:
        with self._changing_models() as models:
            keep_example(archive, folder, self.state.temp)
            models[archive.name] = archive

    def forget_model(self, name: str) -> None:
        with self._changing_models() as models:
            models.pop(name, None)

    @contextmanager
    def _changing_models(self) -> Iterator[dict[str, Archive]]:
        with _locked(self.project):
            if not self.is_alive():
                raise UserError("The server has ended. Start it again: `servekit serve`.")
            self.state.models = (self.find(self.project) or self).state.models
            yield self.state.models
            _save(self.project, self.state)

    def allow_deploys(self) -> None:
        with _locked(self.project):
            self.state.allows_deploy = True
            if self.is_alive():
                _save(self.project, self.state)

    def mark_stopping(self) -> None:
        with suppress(OSError):  # the disk is full, or another stop has just ended the server
            (self.state.temp / "stopping").touch()
        with suppress(UserError):  # the server is not listening yet
            self.client.fail_readiness()

    def is_stopping(self) -> bool:
        return (self.state.temp / "stopping").exists()

    def is_alive(self) -> bool:
        return self._jvm() is not None

    def is_listening(self) -> bool:
        with suppress(psutil.Error):
            return bool((jvm := self._jvm()) and jvm.net_connections("inet"))
        return False

    def was_stopped(self) -> bool:
        """Whether `stop`, in any process, ended the server. False if the server crashed."""
        with _locked(self.project):
            current = self.find(self.project)
        return current is None or current.state.pid != self.state.pid

    def process_ids(self) -> list[int]:
        return [process.pid for process in self._processes()]

    def stop(self, seconds: float = _STOP_SECONDS) -> None:
        """Give the JVM up to `seconds` to shut down, then kill every process that is left."""
        with _locked(self.project):
            if jvm := self._jvm():
                with suppress(psutil.NoSuchProcess):
                    jvm.terminate()
                with suppress(psutil.Error):
                    # TorchServe ends its workers, closes its connections, and then idles for 4 s.
                    wait_until(lambda: not jvm.net_connections("inet"), seconds, _POLL_SECONDS)
            self._clean_up(jvm)

    def _jvm(self) -> psutil.Process | None:
        # The temp folder's name is unique, which a process id is not.
        with suppress(psutil.Error):
            process = psutil.Process(self.state.pid)
            wait_until(process.cmdline, _EXEC_SECONDS, _POLL_SECONDS)
            if f"-Djava.io.tmpdir={self.state.temp}" in process.cmdline():
                return process
        return None

    def _clean_up(self, jvm: psutil.Process | None = None) -> None:
        """Kill the remaining processes, such as a worker that is loading, and remove the state."""

        def none_is_left() -> bool:
            # Look again after each kill, since the JVM may just have started another worker.
            found = self._processes()
            for process in found:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            ending.update(found)
            return not found and not any(map(_is_running, ending))

        ending = {jvm} if jvm else set()
        wait_until(none_is_left, _STOP_SECONDS, _POLL_SECONDS)
        psutil.wait_procs(ending, timeout=0)  # reaps the JVM, if it is our own child
        shutil.rmtree(self.state.temp, ignore_errors=True)
        current = self.find(self.project)
        if current and current.state.pid == self.state.pid:
            with suppress(OSError):  # there is none, or the folder is read-only, as in a pod
                if self.state.needs_token:
                    key_file(self.project).unlink()
            _state_file(self.project).unlink()

    def _processes(self) -> list[psutil.Process]:
        """The JVM and every process that it started."""
        return [process for process in psutil.process_iter() if self._owns(process)]

    def _owns(self, process: psutil.Process) -> bool:
        """The JVM leads its own session, and its descendants inherit its TEMP variable."""
        with suppress(psutil.Error, OSError):
            in_session = os.getsid(process.pid) == self.state.pid
            return in_session and process.environ().get("TEMP") == str(self.state.temp)
        return False


def _save(project: Project, state: State) -> None:
    replace_file(_state_file(project), state.model_dump_json(indent=2).encode())


def _is_running(process: psutil.Process) -> bool:
    """Unlike psutil.wait_procs, this counts a zombie as ended: containers may never reap it."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _locked(project: Project) -> AbstractContextManager[object]:
    return locked(project.state / "server.lock")


def _state_file(project: Project) -> Path:
    return project.state / "server.json"
