"""Sending files to a model on the project's server, for `servekit predict`."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from servekit.common.answering import Item
from servekit.common.errors import UserError
from servekit.common.formats import Format
from servekit.common.project import Project
from servekit.offline.documents import Savers, output_stems
from servekit.offline.uploading import body_and_query, model_warnings
from servekit.runtime.file_reply import DOCUMENT_KEY, FileReply
from servekit.runtime.media.animations import with_several_frames
from servekit.runtime.media.previews import FRAME_SIDE
from servekit.runtime.media.video import is_video
from servekit.runtime.protocols.base64_files import is_file
from servekit.runtime.record import Limits
from servekit.server.process import Server
from servekit.tasks.base import Task
from servekit.tasks.frames import draw_strips, frames_in
from servekit.tasks.page_warnings import warnings_in
from servekit.tasks.registry import ANY_JSON, task_of

FIRST_WITH_FRAMES = 5  # an archive of an earlier format reads only the first frame


class Prediction(NamedTuple):
    file: Path
    data: bytes
    reply: Any
    task: Task
    warnings: list[str]
    previews: list[str]  # of a clip's frames, if they are to be drawn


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
        self._savers = Savers(project.state / "predict.documents")
        self.warnings = model_warnings(record, options) if record else []

    def predict(self, file: Path, will_draw: bool) -> Prediction:
        data, options = file.read_bytes(), self._options
        if has_previews := will_draw and self._is_clip(data):
            options = {"previews": str(FRAME_SIDE)} | options
        # A file that is not an image may be a request's JSON, which is sent unchanged.
        request = body_and_query(Item(data, options), self._record if is_file(data) else None)
        reply = self._client.predict(self._name, *request)
        previews = reply.pop("previews", []) if has_previews and frames_in(reply) else []
        task = task_of(self._record, reply)
        task = task if task.is_valid(reply) else ANY_JSON  # such as the reply to several files
        warnings = [each.describe(file, self._options_in_force) for each in warnings_in(reply)]
        return Prediction(file, data, reply, task, warnings, previews)

    def draw(self, prediction: Prediction, folder: Path) -> Iterator[Path]:
        """Save the task's pictures of a prediction, and yield their paths."""
        file, data, reply, task, _, previews = prediction
        limits = self._record.limits if self._record else Limits()
        if is_video(data) and not previews:
            raise UserError(f"{file} can't be drawn, since its reply has no `frames`.")
        for suffix, picture in (
            draw_strips(task, reply, previews)
            if previews
            else task.draw(data, reply, self._options_in_force, limits)
        ):
            picture.save(png := io.BytesIO(), "PNG")
            path = folder / f"{file.stem}{suffix}.boxes.png"
            yield self._save(file, png.getvalue(), path, ".boxes.png")

    def check_documents(self, folder: Path) -> None:
        inputs = {file.resolve() for file in self._files}
        for path in (self._document_path(file, folder) for file in self._files):
            if path.resolve() in inputs:
                raise UserError(f"{path} is an input, and would be replaced. Give another --out.")

    def save_document(self, prediction: Prediction, folder: Path) -> Iterator[Path]:
        if not (isinstance(prediction.reply, dict) and DOCUMENT_KEY in prediction.reply):
            raise UserError(f"{self._name} gave no document. --format is for OCR.")
        data = FileReply.from_json(prediction.reply[DOCUMENT_KEY]).data
        yield self._save(prediction.file, data, self._document_path(prediction.file, folder))

    def save_tables(self, prediction: Prediction, folder: Path) -> Iterator[Path]:
        for ending, data in prediction.task.tables(prediction.reply, self._options_in_force):
            path = folder / f"{self._stems[str(prediction.file)]}{ending}"
            yield self._save(prediction.file, data, path)

    def _is_clip(self, data: bytes) -> bool:
        record = self._record
        if not (record and record.format >= FIRST_WITH_FRAMES):
            return False
        return is_video(data) or bool(with_several_frames(data, record.limits))

    def _document_path(self, file: Path, folder: Path) -> Path:
        return folder / f"{self._stems[str(file)]}{Format(self._options['format']).suffix}"

    def _save(self, source: Path, data: bytes, wanted: Path, ending: str = "") -> Path:
        return self._savers.of(str(source.resolve())).save(data, wanted, ending)
