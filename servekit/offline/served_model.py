"""Sending files to a model on the project's server, for `servekit predict`."""

from collections.abc import Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from servekit.common.answering import Item
from servekit.common.errors import UserError
from servekit.common.formats import Format
from servekit.common.project import Project
from servekit.offline.documents import output_stems, save
from servekit.offline.uploading import body_and_query, model_warnings
from servekit.runtime.file_reply import DOCUMENT_KEY, FileReply
from servekit.runtime.protocols.base64_files import is_file
from servekit.runtime.record import Limits
from servekit.server.process import Server
from servekit.tasks.base import Task
from servekit.tasks.page_warnings import warnings_in
from servekit.tasks.registry import ANY_JSON, task_of


class Prediction(NamedTuple):
    file: Path
    data: bytes
    reply: Any
    task: Task
    warnings: list[str]


class ServedModel:
    def __init__(
        self, project: Project, name: str, options: dict[str, str], files: Sequence[Path]
    ) -> None:
        self._files = files
        self._stems = output_stems({str(file): file.name for file in files})
        server = Server.running(project)
        self._client, self._name, self._options = server.client, name, options
        self._record = record = server.model(name).record
        self._options_in_force = (record.options if record else {}) | options
        self._pictures: set[Path] = set()
        self.warnings = model_warnings(record, options) if record else []

    def predict(self, file: Path) -> Prediction:
        data = file.read_bytes()
        # A file that is not an image may be a request's JSON, which is sent unchanged.
        request = body_and_query(Item(data, self._options), self._record if is_file(data) else None)
        reply = self._client.predict(self._name, *request)
        task = task_of(self._record, reply)
        task = task if task.is_valid(reply) else ANY_JSON  # such as the reply to several files
        warnings = [each.describe(file, self._options_in_force) for each in warnings_in(reply)]
        return Prediction(file, data, reply, task, warnings)

    def draw(self, prediction: Prediction, folder: Path) -> Iterator[Path]:
        """Save the task's pictures of a prediction, and yield their paths."""
        file, data, reply, task, _ = prediction
        limits = self._record.limits if self._record else Limits()
        for suffix, picture in task.draw(data, reply, self._options_in_force, limits):
            folder.mkdir(parents=True, exist_ok=True)
            picture.save(path := self._unused_path(folder, file.stem + suffix))
            yield path

    def check_documents(self, folder: Path) -> None:
        inputs = {file.resolve() for file in self._files}
        for path in (self._document_path(file, folder) for file in self._files):
            if path.resolve() in inputs:
                raise UserError(f"{path} is an input, and would be replaced. Give another --out.")

    def save_document(self, prediction: Prediction, folder: Path) -> Iterator[Path]:
        if not (isinstance(prediction.reply, dict) and DOCUMENT_KEY in prediction.reply):
            raise UserError(f"{self._name} gave no document. --format is for OCR.")
        path = self._document_path(prediction.file, folder)
        save(FileReply.from_json(prediction.reply[DOCUMENT_KEY]).data, path)
        yield path

    def save_tables(self, prediction: Prediction, folder: Path) -> Iterator[Path]:
        for ending, data in prediction.task.tables(prediction.reply, self._options_in_force):
            save(data, path := folder / f"{self._stems[str(prediction.file)]}{ending}")
            yield path

    def _document_path(self, file: Path, folder: Path) -> Path:
        return folder / f"{self._stems[str(file)]}{Format(self._options['format']).suffix}"

    def _unused_path(self, folder: Path, stem: str) -> Path:
        """Two inputs may share a stem, and no picture may replace another picture or an input."""
        names = chain([f"{stem}.boxes.png"], (f"{stem}-{number}.boxes.png" for number in count(2)))
        path = next(folder / name for name in names if folder / name not in self._pictures)
        self._pictures.add(path)
        return path
