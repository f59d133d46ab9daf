"""The object that owns a project folder's TorchServe process."""

import fcntl
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import psutil
from pydantic import BaseModel

from servekit.archive import Archive
from servekit.errors import UserError
from servekit.project import Project
from servekit.runtime.wording import suggest
from servekit.server.client import Client, Unreachable
from servekit.server.launch import java_command, java_environment
from servekit.server.logs import Logs
from servekit.server.settings import Settings

# Workers' sockets lie in the temp folder, and a socket's path can't pass about 100 bytes.
_MAX_TEMP_PATH = 80
_STOP_SECONDS = 10
_EXEC_SECONDS = 0.5  # a process shows no command line while it is starting one
_DEFAULT_RESPONSE_TIMEOUT = 120  # TorchServe's
_QUEUE_SECONDS = 30  # which that timeout leaves out


class State(BaseModel):
    """.servekit/server.json, by which later commands find the server."""

    pid: int
    root: Path
    temp: Path
    inference_url: str
    management_url: str
    metrics_url: str
    needs_token: bool
    models: dict[str, Archive]  # as they were at the start; the files may be rebuilt since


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
    def start(cls, project: Project, archives: Sequence[Archive], settings: Settings) -> "Server":
        """Returns as soon as the JVM exists; readiness.wait_until_ready tells when it works."""
        with _locked(project):
            if previous := cls.find(project):
                if previous.is_alive():
                    raise UserError(
                        f"This folder's server is already running at {previous.state.inference_url}"
                        ". Run `servekit stop` first."
                    )
                previous._clear_up()
            settings.check_ports()
            temp = _new_temp_folder(project)
            try:
                pid = _spawn(project, archives, settings, temp)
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
                models={archive.name: archive for archive in archives},
            )
            _state_file(project).write_text(state.model_dump_json(indent=2), encoding="utf-8")
            return cls(project, state)

    @cached_property
    def client(self) -> Client:
        records = [each.record for each in self.state.models.values() if each.record]
        slowest = max([_DEFAULT_RESPONSE_TIMEOUT, *(each.response_timeout for each in records)])
        urls = self.state.inference_url, self.state.management_url
        return Client(*urls, self.token, slowest + _QUEUE_SECONDS, self.state.metrics_url)

    def token(self, api: str) -> str | None:
        if not self.state.needs_token:
            return None
        path = _key_file(self.project)
        try:
            return str(json.loads(path.read_text())[api]["key"])
        except (OSError, ValueError) as error:
            raise Unreachable(f"Can't read the server's keys in {path}: {error}") from None

    def model(self, name: str) -> Archive:
        if name not in self.state.models:
            raise UserError(f"The server has no model {name!r}. {suggest(name, self.state.models)}")
        return self.state.models[name]

    def example_file(self, name: str) -> Path | None:
        """None for an archive built elsewhere."""
        path = _example_file(self.state.temp, name)
        return path if path.exists() else None

    def is_alive(self) -> bool:
        return self._jvm() is not None

    def was_stopped(self) -> bool:
        """Whether it ended by `stop`, here or in another process, rather than by itself."""
        with _locked(self.project):
            current = self.find(self.project)
        return current is None or current.state.pid != self.state.pid

    def process_ids(self) -> list[int]:
        return [process.pid for process in self._processes()]

    def stop(self, seconds: float = _STOP_SECONDS) -> None:
        """What has not ended in `seconds` is killed."""
        with _locked(self.project):
            if jvm := self._jvm():
                with suppress(psutil.NoSuchProcess):
                    jvm.terminate()
                _wait_for_end([jvm], seconds)
            self._clear_up()

    def _jvm(self) -> psutil.Process | None:
        # The temp folder's name is unique, which a process id is not.
        with suppress(psutil.Error):
            process = psutil.Process(self.state.pid)
            deadline = time.monotonic() + _EXEC_SECONDS
            while not (command := process.cmdline()) and time.monotonic() < deadline:
                time.sleep(0.01)
            if f"-Djava.io.tmpdir={self.state.temp}" in command:
                return process
        return None

    def _clear_up(self) -> None:
        """Kill what is left, such as a worker that was still loading when the JVM ended."""
        left = self._processes()
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        _wait_for_end(left, _STOP_SECONDS)
        shutil.rmtree(self.state.temp, ignore_errors=True)
        current = self.find(self.project)
        if current and current.state.pid == self.state.pid:
            _key_file(self.project).unlink(missing_ok=True)
            _state_file(self.project).unlink()

    def _processes(self) -> list[psutil.Process]:
        """The JVM, and all that it started."""
        return [process for process in psutil.process_iter() if self._started(process)]

    def _started(self, process: psutil.Process) -> bool:
        """The JVM leads a session of its own, and all in it inherit its temp folder."""
        with suppress(psutil.Error, OSError):
            in_session = os.getsid(process.pid) == self.state.pid
            return in_session and process.environ().get("TEMP") == str(self.state.temp)
        return False


def _spawn(project: Project, archives: Sequence[Archive], settings: Settings, temp: Path) -> int:
    # A private store of links can hold archives from any folder.
    (store := temp / "store").mkdir()
    for archive in archives:
        (store / f"{archive.name}.mar").symlink_to(archive.path.resolve())
        if example := archive.example():
            _example_file(temp, archive.name).write_bytes(example)
    settings.properties["load_models"] = ",".join(f"{each.name}.mar" for each in archives)
    settings.properties.setdefault("model_metrics_auto_detect", "true")
    settings.resolve_auto_workers(archives, settings.machine())
    settings.write(config := temp / "config.properties")
    command = java_command(settings, config, store, temp)
    logs = Logs(project)
    logs.begin()
    with logs.console.open("wb") as console:
        return subprocess.Popen(
            command,
            cwd=project.root,
            env=java_environment(settings, temp, logs.folder.resolve()),
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ).pid


def _new_temp_folder(project: Project) -> Path:
    """In the project where that fits, since systems clear old files out of /tmp."""
    parents = (project.state.resolve(), Path(tempfile.gettempdir()), Path("/tmp"))
    name_length = len("/servekit-12345678")
    parent = next(each for each in parents if len(bytes(each)) + name_length <= _MAX_TEMP_PATH)
    return Path(tempfile.mkdtemp(prefix="servekit-", dir=parent))


def _wait_for_end(processes: list[psutil.Process], seconds: float) -> None:
    """Unlike psutil.wait_procs, this counts a zombie as ended: containers may never reap it."""

    def runs(process: psutil.Process) -> bool:
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + seconds
    while any(map(runs, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    psutil.wait_procs(processes, timeout=0)  # reaps our own child


@contextmanager
def _locked(project: Project) -> Iterator[None]:
    project.state.mkdir(exist_ok=True)
    with (project.state / "server.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _state_file(project: Project) -> Path:
    return project.state / "server.json"


def _example_file(temp: Path, model: str) -> Path:
    return temp / f"{model}.example"


def _key_file(project: Project) -> Path:
    return project.root / "key_file.json"  # TorchServe writes it in its working directory
