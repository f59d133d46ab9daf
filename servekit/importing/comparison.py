"""Comparing an old archive's answers, on a real server, with the imported model's."""

import json
import math
import tempfile
from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

from servekit.common.archive import MANIFEST_FILE, Archive
from servekit.common.loaded_archive import LoadedArchive
from servekit.common.project import Project
from servekit.runtime.errors import RequestError
from servekit.server.client import Refused
from servekit.server.monitoring.readiness import failure
from servekit.server.private import private_server
from servekit.tasks.registry import task_of

_ONNX_HANDLER = Path(__file__).with_name("stock_onnx_handler.py")


class Agreement(NamedTuple):
    shares: dict[str, float]  # by image, from 0 to 1
    largest_gap: float  # between the two sides' best scores for an image
    unanswered: list[str]  # the images that the old archive failed on


def compare(project: Project, old: Archive, new: Path, images: Mapping[str, bytes]) -> Agreement:
    theirs = _old_answers(project, old, images)
    shares, gaps = {}, [0.0]
    with LoadedArchive(new, on_cpu=True) as model:
        task = copy(task_of(model.record))
        task.score_tolerance = math.inf  # the scores' gap is reported by itself
        for name, old_answer in theirs.items():
            (answer,) = model.answer([images[name]])
            shares[name] = (
                0 if isinstance(answer, RequestError) else task.agreement(old_answer, answer)
            )
            if shares[name]:
                gaps.append(abs(_best_score(answer) - _best_score(old_answer)))
    return Agreement(shares, max(gaps), [name for name in images if name not in theirs])


def _old_answers(project: Project, old: Archive, images: Mapping[str, bytes]) -> dict[str, Any]:
    answers = {}
    with (
        tempfile.TemporaryDirectory(prefix="servekit-import-") as folder,
        private_server(project, [_runnable(old, Path(folder))]) as server,
    ):
        for name, image in images.items():
            try:
                answers[name] = server.client.predict(f"{old.name}/{old.version}", image)
            except Refused as error:  # the stock handlers fail on grey images and on transparency
                refusal = error
        if not answers:
            problem = f"The old archive answered none of the images: {refusal}."
            raise failure(server.logs, problem, old)
    return answers


def _runnable(old: Archive, folder: Path) -> Archive:
    manifest = old.manifest()
    if not manifest["model"].get("serializedFile", "").endswith(".onnx"):
        return old
    manifest["model"]["handler"] = _ONNX_HANDLER.name
    changed = {MANIFEST_FILE: json.dumps(manifest), _ONNX_HANDLER.name: _ONNX_HANDLER.read_text()}
    return old.copy_with(changed, folder / "old.mar")


def _best_score(reply: Any) -> float:
    scores = reply.values() if isinstance(reply, dict) else (each["score"] for each in reply)
    return float(max(scores, default=0))
