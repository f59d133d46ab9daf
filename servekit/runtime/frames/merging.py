"""Merges the results of a clip's frames into one, as each task does."""

import base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from servekit.runtime.types import Json


@dataclass
class Frame:
    """A frame that was read."""

    number: int
    """Its place in the file, counted from 0."""
    seconds: float | None
    """When it is shown, or None for a page."""
    result: Any
    duration: float = 1
    """The seconds until the next frame that was read, or until the end. For a page it is 1."""

    @property
    def place(self) -> Json:
        return {"frame": self.number, "seconds": self.seconds}


def merge_by_task(task: str | None, frames: Sequence[Frame], options: Any) -> Any:
    """Keys that the task does not know come from the frame that is shown longest."""
    longest = max(frames, key=lambda each: each.duration).result
    if (merge := _BY_TASK.get(task or "")) is None:
        return longest
    return merge(frames, longest, options)


def _labels(frames: Sequence[Frame], longest: Json, options: Any) -> Json:
    """A label among the best overall is among the best of the frame where it scores highest."""
    is_stock = not isinstance(longest.get("predictions"), list)
    rankings = [
        [{"label": label, "score": score} for label, score in each.result.items()]
        if is_stock
        else [prediction | each.place for prediction in each.result["predictions"]]
        for each in frames
    ]
    best: dict[object, Json] = {}
    for each in sorted((e for own in rankings for e in own), key=lambda e: -e["score"]):
        best.setdefault(each.get("index", each["label"]), each)
    kept = list(best.values())[: getattr(options, "top_k", None)]
    return {e["label"]: e["score"] for e in kept} if is_stock else longest | {"predictions": kept}


def _boxes(frames: Sequence[Frame], longest: Any, options: Any) -> Any:
    if isinstance(longest, list):
        return [box | each.place for each in frames for box in each.result]
    boxes = [box | each.place for each in frames for box in each.result["detections"]]
    return longest | {"detections": boxes}


def _vector(frames: Sequence[Frame], longest: Json, options: Any) -> Json:
    is_text = isinstance(longest["embedding"], str)
    vectors = [each.result["embedding"] for each in frames]
    if is_text:
        vectors = [np.frombuffer(base64.b64decode(each), "<f4") for each in vectors]
    mean = np.average(vectors, axis=0, weights=[each.duration + 1e-9 for each in frames])
    if getattr(options, "normalize", False):
        mean /= np.linalg.norm(mean) or 1
    if is_text:
        return longest | {"embedding": base64.b64encode(mean.astype("<f4").tobytes()).decode()}
    return longest | {"embedding": [float(f"{each:.7g}") for each in mean.tolist()]}


def _text(frames: Sequence[Frame], longest: Json, options: Any) -> Json:
    texts = new_lines(each.result["text"] for each in frames)
    pages = [page | each.place for each in frames for page in each.result["pages"]]
    return longest | {"text": "\n\n".join(filter(None, texts)), "pages": pages}


def new_lines(texts: Iterable[str]) -> Iterator[str]:
    """Each frame's text, less the lines that the frame before also had."""
    for before, text in pairwise(["", *texts]):
        seen = {line.strip() for line in before.splitlines()} - {""}
        yield "\n".join(line for line in text.splitlines() if line.strip() not in seen).strip("\n")


_BY_TASK: dict[str, Callable[[Sequence[Frame], Any, Any], Any]] = {
    "classifier": _labels,
    "detector": _boxes,
    "embedder": _vector,
    "ocr": _text,
}
