"""The in-process model that `servekit.load` returns."""

import os
import threading
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from servekit.common.answering import Item
from servekit.common.loaded_archive import LoadedArchive
from servekit.offline.predicting import File, Predicting
from servekit.runtime.protocols.replies import FileEncoder


class Model(Predicting):
    """An archive loaded into this process. It is thread-safe, and runs one batch at a time."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        loaded = LoadedArchive(Path(path).expanduser())
        self._loaded: LoadedArchive | None = loaded
        self._record, self._limits = loaded.record, loaded.record.limits
        self._lock = threading.Lock()

    @property
    def name(self) -> str:
        return self._record.name

    @property
    def version(self) -> str:
        return self._record.version

    def close(self) -> None:
        """Wait for any running batch, then free the model's memory and files."""
        with self._lock:
            if self._loaded:
                self._loaded.close()
            self._loaded = None

    def _outcomes(
        self, files: Iterator[File | Exception], options: Mapping[str, object]
    ) -> Iterator[Any]:
        while batch := list(islice(files, self._record.batch_size)):
            read = [each for each in batch if isinstance(each, File)]
            with self._lock:
                if self._loaded is None:
                    raise ValueError(f"{self.name} is closed. Load it again.")
                items = [Item(e.data, options, not e.is_encoded_here, FileEncoder()) for e in read]
                answered = iter(self._loaded.outcomes(items))
            yield from (next(answered) if isinstance(each, File) else each for each in batch)
