"""Object detection: a label, a score and a box for each object in an image."""

import json
from typing import Annotated, Any, Literal

import cv2
import numpy as np
from pydantic import BeforeValidator, Field

from servekit.runtime import (
    BadRequest,
    BaseOptions,
    Image,
    ImageContext,
    ImageHandler,
    NDArray,
    output,
)

from .fitting import Fitter
from .layouts import Layout, suppress_overlaps


def _split_names(value: object) -> object:
    is_plain_text = isinstance(value, str) and not value.lstrip().startswith("[")
    return [name.strip() for name in str(value).split(",")] if is_plain_text else value


class Detector(ImageHandler):
    task = "detector"  # this also tells the build to read the weights as a detector's
    may_share_process = True  # remove this line from a copy that changes process-wide state

    class Options(BaseOptions):
        min_score: float = Field(default=0.5, ge=0, le=1, description="The lowest score to return.")
        max_detections: int = Field(default=100, ge=1, description="The most objects to return.")
        labels: Annotated[list[str] | None, BeforeValidator(_split_names)] = Field(
            default=None, description="Return only objects with these labels."
        )
        max_overlap: float = Field(
            default=0.6,
            ge=0,
            le=1,
            description="For YOLO: the IoU above which a box is a duplicate.",
        )
        reply_format: Literal["detections", "stock"] = Field(
            default="detections", description="stock replies as TorchServe's object_detector does."
        )

    def setup(self) -> None:
        self.labels = self.file("labels.txt").read_text(encoding="utf-8").splitlines()
        # What the build found out about the network's input and outputs.
        facts = json.loads(self.file("model.detection.json").read_bytes())
        self.layout = Layout(**facts["outputs"])
        self.fitter = Fitter(**facts["fitting"], **facts["resizing"])
        cv2.setNumThreads(1)  # the cores belong to the other workers, and to the engine

    def preprocess(self, image: Image, context: ImageContext) -> NDArray:
        pixels, context.state["window"] = self.fitter.fit(image)
        context.state["size"] = pixels.shape[1::-1]
        return pixels

    def working_bytes(self, width: int, height: int) -> float:
        return self.fitter.working_bytes((width, height))

    def postprocess(self, outputs: Any, options: Options, context: ImageContext) -> Any:
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        found = self.layout.decode(outputs, context.state["size"], len(self.labels))
        found = found.only(
            (found.scores >= options.min_score) & self._is_wanted(options)[found.classes]
        )
        found = found.only(np.argsort(-found.scores, kind="stable"))
        if found.may_overlap:
            found = suppress_overlaps(found, options.max_overlap)
        found = found.only(slice(options.max_detections))

        (width, height), (left, top, across, down) = context.original_size, context.state["window"]
        shares = (found.boxes - np.tile([left, top], 2)) / np.tile([across, down], 2)
        boxes = (shares.clip(0, 1) * np.tile([width, height], 2)).round(1).tolist()
        detections = [
            {"label": self.labels[index], "index": index, "score": round(score, 6), "box": box}
            for index, score, box in zip(
                found.classes.tolist(), found.scores.tolist(), boxes, strict=True
            )
        ]
        if options.reply_format == "stock":
            return [{each["label"]: each["box"], "score": each["score"]} for each in detections]
        return {"width": width, "height": height, "detections": detections}

    def _is_wanted(self, options: Options) -> NDArray:
        if options.labels is None:
            return np.ones(len(self.labels), bool)
        if unknown := [name for name in options.labels if name not in self.labels]:
            known = ", ".join(dict.fromkeys(self.labels))
            raise BadRequest(
                f"Option labels: no label is {unknown[0][:50]!r}. They are {known[:500]}"
            )
        return np.isin(self.labels, options.labels)

    # Images in one request have different counts of objects, so shorter rows are padded.
    @output("boxes", "FP32", shape=[-1, 4], padding=0)
    def boxes(self, reply: Any) -> NDArray:
        return np.reshape([box for _, _, box in _objects(reply)], (-1, 4))

    @output("scores", "FP32", shape=[-1], padding=-1)
    def scores(self, reply: Any) -> list[float]:
        return [score for _, score, _ in _objects(reply)]

    @output("classes", "BYTES", shape=[-1], padding="")
    def classes(self, reply: Any) -> list[str]:
        return [label for label, _, _ in _objects(reply)]


def _objects(reply: Any) -> list[tuple[str, float, list[float]]]:
    """Each label, score and box, from either reply_format."""
    if isinstance(reply, dict):
        return [(each["label"], each["score"], each["box"]) for each in reply["detections"]]
    return [(label := next(iter(each)), each["score"], each[label]) for each in reply]
