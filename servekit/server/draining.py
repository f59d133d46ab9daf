"""Waiting until a model, or the whole server, has no request in flight."""

from contextlib import suppress

from servekit.common.polling import wait_until
from servekit.server.client import Refused, Unreachable
from servekit.server.process import Server

_QUIET_SECONDS = 0.3  # a client's next request follows its last reply closely


def drain_version(server: Server, name: str, version: str, seconds: float) -> bool:
    """Wait until one version of a model is idle, and return whether that happened in time."""

    def is_drained() -> bool:
        model = server.client.status().find(name, version)
        return model is None or (not model.has_work and model.quiet_seconds > _QUIET_SECONDS)

    return wait_until(is_drained, seconds)


def drain_server(server: Server, seconds: float) -> bool:
    """Fail readiness from now on, and return whether every request was answered in time."""

    def is_drained() -> bool:
        if not server.is_listening():
            return True
        with suppress(Unreachable, Refused):
            status = server.client.status()
            has_work = any(each.has_work for each in status.models)
            return not has_work and status.quiet_seconds > _QUIET_SECONDS
        return False

    server.mark_stopping()
    return seconds <= 0 or wait_until(is_drained, seconds)
