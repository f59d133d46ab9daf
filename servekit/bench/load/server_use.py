"""The CPU time and memory that a server uses during a run, as its front reports them."""

from contextlib import suppress

from servekit.bench.analysis.runs import ServerUse
from servekit.bench.load.plan import Target
from servekit.bench.load.targets import client_of
from servekit.common.errors import UserError
from servekit.front.reports import ServerStatus


class UseMeter:
    """Counts from when it is made."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._before = self._status()

    def read(self) -> ServerUse | None:
        """Returns None for a server that has no management API, or that servekit did not start."""
        if not (self._before and (after := self._status())):
            return None
        return ServerUse(after.cpu_seconds - self._before.cpu_seconds, after.used_bytes / 2**20)

    def _status(self) -> ServerStatus | None:
        if self._target.management_url:
            with suppress(UserError, ValueError):
                return client_of(self._target).status()
        return None
