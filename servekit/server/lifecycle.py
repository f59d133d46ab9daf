"""The steps of `servekit serve` and `servekit stop`, with their handling of signals."""

import math
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from packaging.version import Version

import servekit
from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.polling import wait_until
from servekit.common.project import Project
from servekit.common.terminal import say, warn
from servekit.runtime.messages import listed
from servekit.server.archives.selection import Selection
from servekit.server.config.settings import Settings
from servekit.server.draining import drain_server
from servekit.server.monitoring.logs import Logs
from servekit.server.monitoring.readiness import ModelsFailed, wait_until_ready
from servekit.server.process import Server
from servekit.server.retrying import keep_trying
from servekit.server.staging import SMALL_FLEET
from servekit.server.start_lock import StartLock


@contextmanager
def starting(
    project: Project,
    models: Sequence[str],
    settings: Settings,
    allows_deploy: bool,
    forget_deploys: bool,
    lock: StartLock,
) -> Iterator[tuple[Server, str]]:
    """Yield a new server once each model is ready or has failed, and the errors of those that
    failed. It keeps running unless every model fails, or the block does."""
    selection = Selection(project, models, forget_deploys, warn)
    if older := [archive.name for archive in selection.archives if _is_outdated(archive)]:
        warn(
            f"An older servekit built {listed(older, 10)}. An archive keeps the code that it was "
            f"built with, so run `servekit archive` to get the fixes of {servekit.__version__}."
        )
    machine = settings.machine()
    for archive in selection.archives:
        for warning in settings.warnings_for(archive, machine):
            warn(warning)
    server = Server.start(
        project, selection.archives, settings, lock.check_wanted, selection.unreadable
    )
    lock.close()
    try:
        for warning in settings.warnings:
            warn(warning)
        names = server.state.models
        served = ", ".join(names) if len(names) <= SMALL_FLEET else f"{len(names):,} models"
        say(f"Starting TorchServe with {served}")
        errors = list((unserved := server.unserved()).values())
        try:
            wait_until_ready(server)
        except ModelsFailed as failed:
            errors.append(str(failed))
            if failed.names >= names.keys():
                raise UserError("\n".join(errors)) from None
        selection.commit(allows_deploy, unserved)
        if unserved:
            keep_trying(server)
        if allows_deploy:
            server.allow_deploys()
        yield server, "\n".join(errors)
    except BaseException:
        _stop_now(server)
        raise


def _is_outdated(archive: Archive) -> bool:
    built_by = archive.record and archive.record.built_with.get("servekit")
    return bool(built_by) and Version(str(built_by)) < Version(servekit.__version__)


def run_in_foreground(server: Server, greeting: str, grace: float, show_log: bool) -> None:
    """Wait until the server ends, or stop it gracefully on Ctrl-C, SIGTERM or SIGHUP."""
    try:
        say(greeting)  # inside the block, since a supervisor may send its signal on seeing this
        if show_log:
            for line in Logs(server.project).follow(server.is_alive):
                say(line)
        wait_until(lambda: not server.is_alive(), math.inf, interval=0.25)
    except KeyboardInterrupt:
        stop_gracefully(server, grace)
        return
    if not server.was_stopped():
        raise UserError("TorchServe ended unexpectedly. See `servekit logs`.")
    _stop_now(server)


def stop_gracefully(server: Server, grace: float) -> None:
    """Fail readiness, wait up to `grace` seconds for the requests in flight, and stop."""
    # A supervisor may repeat its SIGTERM. Only Ctrl-C cuts the wait short.
    _ignore(signal.SIGTERM, signal.SIGHUP)
    with suppress(KeyboardInterrupt):
        if not drain_server(server, grace):
            warn(f"The server was still busy after {grace:g} s, so some requests are cut off.")
    _stop_now(server)


def _stop_now(server: Server) -> None:
    _ignore(signal.SIGINT, signal.SIGTERM, signal.SIGHUP)  # or workers would be left behind
    server.stop()


def _ignore(*signals: signal.Signals) -> None:
    for number in signals:
        signal.signal(number, signal.SIG_IGN)
