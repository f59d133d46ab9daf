"""Has archives unpacked again, if their folders are deleted while the server runs."""

import subprocess
import sys
from collections.abc import Sequence

from servekit.supervisor.model_state import ModelState

_LOOK_SECONDS = 2
_RETRY_SECONDS = 15  # for a folder that could not be restored


class Restorer:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._looked = self._failed = -float("inf")

    def watch(self, every: Sequence[ModelState], active: Sequence[ModelState], now: float) -> None:
        """Also holds back the workers of a model whose folder is on its way."""
        if self._process and (status := self._process.poll()) is not None:
            self._process, self._failed = None, now if status else self._failed
        waking = [m for m in active if not m.live and not m.pool.folder.exists()]
        is_due = waking or now - self._looked > _LOOK_SECONDS
        if is_due and not self._process and now - self._failed > _RETRY_SECONDS:
            self._looked = now
            if missing := [m.pool.folder for m in (*waking, *every) if not m.pool.folder.exists()]:
                command = [sys.executable, "-P", "-m", "servekit.server.archives.restore"]
                self._process = subprocess.Popen(
                    [*command, *dict.fromkeys(missing)], stdin=subprocess.DEVNULL, stdout=sys.stderr
                )
        for model in waking if self._process else ():
            model.retry_at = now + 0.05
