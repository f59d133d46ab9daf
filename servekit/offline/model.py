"""An archive loaded into this process. Its handler runs on the installed runtime."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from servekit.archive import Archive
from servekit.errors import UserError
from servekit.runtime.clock import Clock
from servekit.runtime.engines import Placement
from servekit.runtime.errors import RequestError
from servekit.runtime.loader import assemble, load_networks, threads_for
from servekit.runtime.record import EXAMPLE_FILE
from servekit.runtime.request import Request


class Model:
    def __init__(self, path: Path, on_cpu: bool = False) -> None:
        archive = Archive.read(path)
        if archive.record is None:
            raise UserError(f"{path} was not built by servekit, so only TorchServe can run it.")
        self.record = archive.record
        if on_cpu:
            self.record.device = "cpu"
        self._folder = Path(tempfile.mkdtemp(prefix="servekit-"))
        try:
            archive.extract(self._folder)
            gpu = None if self.record.device == "cpu" else _first_gpu()
            placement = Placement(threads=threads_for(self.record, workers=1), gpu=gpu)
            networks = load_networks(self._folder, self.record, placement)
            self.pipeline = assemble(self._folder, self.record, networks)
        except BaseException:
            self.close()
            raise

    def warm_up(self) -> None:
        self.pipeline.warm_up((self._folder / EXAMPLE_FILE).read_bytes())

    def answer(self, files: Sequence[bytes], **options: object) -> list[Any | RequestError]:
        """For each file, what the server would reply, or the error."""
        replies = self.pipeline.run([Request([file], options) for file in files], Clock())
        return [reply.error or json.loads(reply.body) for reply in replies]

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _first_gpu() -> int | None:
    import torch

    return 0 if torch.cuda.is_available() else None
