"""Waiting until models can answer, and explaining those that can't."""

import time
from collections.abc import Collection

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.polling import wait_until
from servekit.front.reports import ModelStatus
from servekit.server.client import Refused, Unreachable, UntrustedCertificate
from servekit.server.monitoring.logs import Logs
from servekit.server.process import Server
from servekit.server.staging import SMALL_FLEET

_TRACEBACK_SECONDS = 5
# The server ends a slow worker at the model's startupTimeout. This is for a JVM that hangs.
GIVE_UP_SECONDS = 3600


class ModelsFailed(UserError):
    """Some models can't answer, and the server is running."""

    def __init__(self, error: UserError, names: Collection[str]) -> None:
        super().__init__(str(error))
        self.names = set(names)


def wait_until_ready(server: Server, seconds: float = GIVE_UP_SECONDS) -> None:
    """Wait until every model can answer. A few models are also sent their examples."""
    archives = server.state.models.values()
    wait_for_models(server, archives, server.logs, seconds)
    for archive in archives if len(archives) <= SMALL_FLEET else ():
        try:
            answer_example(server, archive.name)
        except (Refused, Unreachable) as error:
            # Clients fill the queue while a server restarts. Its workers tried the example at load.
            if isinstance(error, Refused) and error.is_overload:
                continue
            problem = f"{archive.name} failed its example request with {error}"
            raise ModelsFailed(failure(server.logs, problem, archive), [archive.name]) from None


def wait_for_models(
    server: Server, archives: Collection[Archive], logs: Logs, seconds: float = GIVE_UP_SECONDS
) -> None:
    """Raises one error that names every model that failed."""
    pending, problems = list(archives), dict[str, str]()
    crashed: Archive | None = None  # the last whose cause is in the log
    pids: dict[str, int] = {}

    def all_are_known() -> bool:
        nonlocal crashed
        if not server.is_alive():
            if server.was_stopped():
                raise UserError("The server was stopped before it was ready.")
            raise failure(
                logs, f"TorchServe exited while {pending[0].name} was loading.", pending[0]
            )
        try:
            status = server.client.status()
        except UntrustedCertificate:
            raise
        except Unreachable:
            return False
        models = {(each.name, each.version): each for each in status.models if each.is_registered}
        for archive in list(pending):
            model = models.get((archive.name, archive.version))
            if problem := _problem(archive, model, pids):
                problems[archive.name] = problem
                is_in_log = not model or model.failed_loads or not model.failure
                crashed = archive if is_in_log else crashed
            if problem or (model and model.is_settled):
                pending.remove(archive)
        return not pending

    # Asking for a large fleet's state takes time from its loading.
    if not wait_until(all_are_known, seconds, interval=0.05 + len(archives) / 1000):
        problems |= {e.name: f"{e.name} was not ready in {seconds:.0f} s." for e in pending}
        crashed = pending[-1]
    if problems:
        text = "\n".join(problems.values())
        raise ModelsFailed(failure(logs, text, crashed) if crashed else UserError(text), problems)


def answer_example(server: Server, name: str) -> None:
    """Send a model its example request. An archive built elsewhere has none, and is skipped."""
    if example := server.example_file(name):
        server.client.predict(name, example.read_bytes())


def failure(logs: Logs, problem: str, archive: Archive) -> UserError:
    """Make an error from `problem` and the cause that the log gives."""
    # Where TorchServe runs the workers, it may lose the first traceback. The next is the same.
    wait_until(
        lambda: not logs.a_worker_died(archive) or logs.traceback(archive), _TRACEBACK_SECONDS
    )
    time.sleep(0.5)  # the rest of a traceback is still on its way to the log
    return UserError(f"{problem} {logs.failure(archive)}")


def _problem(archive: Archive, model: ModelStatus | None, pids: dict[str, int]) -> str | None:
    if model is None:  # archives are opened before the ports are
        return f"TorchServe did not load {archive.path}."
    if model.failed_loads:
        return f"{archive.name} failed to load: {model.load_error.rstrip('.')}."
    for worker in model.workers:
        # Where TorchServe runs the workers, a new process is the only sign of a failed load.
        if worker.pid > 0 and pids.setdefault(worker.id, worker.pid) != worker.pid:
            return f"{archive.name} failed to load."
    return model.failure
