"""An archive loaded into this process. Its handler runs on the installed runtime."""

import json
import logging
import shutil
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from servekit.common.answering import Item, answer_items
from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.runtime.engines import Placement
from servekit.runtime.errors import RequestError
from servekit.runtime.loader import assemble, load_networks, threads_for
from servekit.runtime.record import EXAMPLE_FILE, Record

log = logging.getLogger(__name__)


class LoadedArchive:
    def __init__(self, path: Path, on_cpu: bool = False) -> None:
        archive = Archive.read(path)
        self.record = own_record(archive)
        if on_cpu:
            self.record.device = "cpu"
        self._folder = Path(tempfile.mkdtemp(prefix="servekit-"))
        self._remove_folder = weakref.finalize(self, shutil.rmtree, self._folder, True)
        try:
            archive.extract(self._folder)
            gpu = 0 if count_gpus(self.record) else None
            placement = Placement(threads=threads_for(self.record, workers=1), gpu=gpu)
            networks = load_networks(self._folder, self.record, placement)
            self.pipeline = assemble(self._folder, self.record, networks)
        except BaseException:
            self.close()
            raise

    def warm_up(self) -> None:
        self.pipeline.warm_up((self._folder / EXAMPLE_FILE).read_bytes())

    def answer(self, files: Sequence[bytes], /, **options: object) -> list[Any | RequestError]:
        """Return the server's reply, or the error, for each file."""
        return self.outcomes([Item(file, options) for file in files])

    def outcomes(self, items: Sequence[Item]) -> list[Any | RequestError]:
        replies = answer_items(self.pipeline, items)
        for warning in (each.file.warning for each in replies if each.file and each.file.warning):
            # Not warnings.warn, which shows a message once however many files it applies to.
            log.warning("%s: %s. format=json has the details.", self.record.name, warning)
        return [e.error or (e.file.content if e.file else json.loads(e.body)) for e in replies]

    def close(self) -> None:
        self._remove_folder()
        for name, module in list(sys.modules.items()):
            if name.startswith("servekit_handler_") and str(self._folder) in str(module.__file__):
                del sys.modules[name]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def own_record(archive: Archive) -> Record:
    if archive.record is None:
        raise UserError(f"{archive.path} was not built by servekit, so only TorchServe can run it.")
    return archive.record


def count_gpus(record: Record) -> int:
    """Count the GPUs that the model may use."""
    if record.device == "cpu":
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
