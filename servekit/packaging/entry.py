"""Copied into each archive as the module that TorchServe loads."""

import sys
from pathlib import Path
from typing import Any


class Entry:
    def initialize(self, context: Any) -> None:
        # Use the archive's own copy of the runtime, whatever is installed or on PYTHONPATH.
        if sys.path[0] != (folder := str(Path(__file__).parent)):
            sys.path.insert(0, folder)
        # Imported here, because TorchServe hides an ImportError from the top of the file.
        from servekit.runtime.torchserve.worker import Worker

        self._worker = Worker()
        self._worker.initialize(context)

    def handle(self, batch: list[Any], context: Any) -> list[bytes]:
        return self._worker.handle(batch, context)
