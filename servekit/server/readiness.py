"""Whether a server really works. Its /ping says Healthy even while every worker is crashing."""

import time

from servekit.archive import Archive
from servekit.errors import UserError
from servekit.server.client import Refused, Unreachable
from servekit.server.process import Server

_POLL_SECONDS = 0.25
# TorchServe ends a slow worker at the model's startupTimeout. This is for a JVM that hangs.
_GIVE_UP_SECONDS = 3600


def wait_until_ready(server: Server, seconds: float = _GIVE_UP_SECONDS) -> None:
    """Returns once every worker is up and every model has answered its example."""
    deadline = time.monotonic() + seconds
    pids: dict[str, int] = {}
    for archive in server.state.models.values():
        while not _workers_ready(server, archive, pids):
            if time.monotonic() > deadline:
                raise _failed(server, f"{archive.name} was not ready in {seconds:.0f} s.")
            time.sleep(_POLL_SECONDS)
        try:
            answer_example(server, archive.name)
        except (Refused, Unreachable) as error:
            problem = f"{archive.name} failed its example request with {error}"
            raise _failed(server, problem, archive.name) from None


def answer_example(server: Server, name: str) -> None:
    """An archive built elsewhere has no example, so its ready workers have to do."""
    if example := server.example_file(name):
        server.client.predict(name, example.read_bytes())


def _workers_ready(server: Server, archive: Archive, pids: dict[str, int]) -> bool:
    if not server.is_alive():
        raise _failed(server, "TorchServe exited while starting.")
    if server.logs.a_worker_died():
        raise _failed(server, "A model failed to load.")
    try:
        workers = server.client.describe(archive.name)["workers"]
    except Unreachable:
        return False
    except Refused as error:  # archives are opened before the ports are
        raise _failed(server, f"TorchServe did not load {archive.path} ({error}).") from None
    for worker in workers:
        # A crash in native code, or a timeout, leaves no traceback: only a new process.
        if worker["pid"] > 0 and pids.setdefault(worker["id"], worker["pid"]) != worker["pid"]:
            problem = f"A worker of {archive.name} was killed or timed out while loading."
            raise _failed(server, problem, archive.name)
    return bool(workers) and all(worker["status"] == "READY" for worker in workers)


def _failed(server: Server, problem: str, model: str | None = None) -> UserError:
    time.sleep(0.5)  # the rest of a traceback is still on its way to the log
    return UserError(f"{problem} {server.logs.failure(model)}")
