"""Private servers: temporary servers on free loopback ports, for tuning and measuring."""

import shutil
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from servekit.common.archive import Archive
from servekit.common.locks import locked
from servekit.common.project import Project
from servekit.server.config.settings import Settings
from servekit.server.monitoring.readiness import GIVE_UP_SECONDS, wait_until_ready
from servekit.server.process import Server
from servekit.supervisor.budget import Budget


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def private_settings(project: Project) -> Settings:
    """The project's settings, with free loopback ports and no tokens, TLS or model API."""
    settings = Settings.read(project.config)
    properties, settings.key_pair = settings.properties, None
    for listener, port in zip(("inference", "management", "metrics"), free_ports(3), strict=True):
        properties[f"{listener}_address"] = f"http://127.0.0.1:{port}"
    for listener in ("grpc_inference", "grpc_management"):
        properties |= {f"{listener}_address": "127.0.0.1", f"{listener}_port": "0"}
    properties |= {
        "disable_token_authorization": "true",
        "metrics_mode": "prometheus",
        "enable_model_api": "false",
        "allowed_urls": "(?!)",
        "enable_metrics_api": "true",
    }
    properties.pop("model_snapshot", None)  # it would override the archive
    for key in {"plugins_path", "metrics_config"} & properties.keys():
        properties[key] = str(project.root.resolve() / properties[key])
    return settings


def start_private(
    folder: Project,
    archives: Sequence[Archive],
    settings: Settings,
    timeout: float = GIVE_UP_SECONDS,
) -> Server:
    """Start a server in a scratch folder, and wait until it is ready. A failure removes both."""
    try:
        server = Server.start(folder, archives, settings)
        # If memory runs out, the kernel ends this server and not the user's. Workers inherit it.
        with suppress(OSError):
            Path(f"/proc/{server.state.pid}/oom_score_adj").write_text("1000")
        wait_until_ready(server, timeout)
    except BaseException:
        remove_private(folder)
        raise
    return server


@contextmanager
def private_server(
    project: Project, archives: Sequence[Archive], budget: Budget | None = None
) -> Iterator[Server]:
    """A server that is ready, and lasts for one block. Two in one project take turns, since each
    would disturb the other's timings."""
    folder, settings = Project(project.state / "private"), private_settings(project)
    settings.budget = budget or settings.budget
    with locked(project.state / "private.lock"):
        remove_private(folder)  # left by a command that was killed
        try:
            yield start_private(folder, archives, settings)
        finally:
            remove_private(folder)


def remove_private(folder: Project) -> None:
    """Stop the scratch folder's server at once, and delete the folder."""
    if server := Server.find(folder):
        server.stop(seconds=0)
    shutil.rmtree(folder.root, ignore_errors=True)
