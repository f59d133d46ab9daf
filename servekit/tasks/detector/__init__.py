"""Object detection: labelled boxes, in servekit's reply format or stock TorchServe's."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from servekit.common.errors import UserError
from servekit.common.intervals import Interval
from servekit.common.loaded_archive import LoadedArchive
from servekit.runtime.record import LABELS_FILE, Limits
from servekit.tasks.base import Evaluation, Finding, Progress, Task, answer_all
from servekit.tasks.detector.datasets import read_boxes
from servekit.tasks.detector.drawing import draw_boxes
from servekit.tasks.detector.scoring import MeanAveragePrecision, detections_in, matched_share
from servekit.tasks.frames import when

_MIN_SHARE_OF_MAP = 0.99
_MIN_AGREEMENT = 0.9
_SURE_SCORE = 0.5
_FEWEST_OBJECTS = 20


class Detection(Task):
    name = "detector"
    exporter = "servekit.tasks.detector.export.DetectorExporter"
    agreement_means = "the share of boxes that both versions find, with close scores"
    min_score = 0.5
    has_gate = True
    scoring_options = {  # noqa: RUF012
        "min_score": 0.001,
        "max_detections": 100,  # as COCO counts
        "labels": None,
        "reply_format": "detections",
    }

    def check(self, result: Any) -> bool:
        return all(
            isinstance(label, str) and len(box) == 4 and all(map(math.isfinite, [score, *box]))
            for label, score, box in detections_in(result)
        )

    def recognises(self, result: Any) -> bool:
        return bool(result) and self.is_valid(result)

    def describe(self, result: Any) -> list[str]:
        found = result["detections"] if isinstance(result, dict) else result
        lines = [
            f"{score:6.1%}  {label}  {[round(each) for each in box]}{when(own)}"
            for (label, score, box), own in zip(detections_in(result), found, strict=True)
        ]
        return lines or ["(no objects)"]

    def draw(
        self, data: bytes, result: Any, options: Mapping[str, object], limits: Limits
    ) -> Iterator[tuple[str, Image]]:
        yield "", draw_boxes(data, detections_in(result), limits)

    def evaluate(self, model: LoadedArchive, folder: Path, progress: Progress) -> Evaluation:
        labels = model.pipeline.handler.file(LABELS_FILE).read_text("utf-8").splitlines()
        warnings: list[str] = []
        if not (truths := read_boxes(folder, labels, warnings.append)):
            raise UserError(
                f"{folder} has no boxes. Add a COCO JSON file, or a YOLO .txt for each image."
            )
        options = self.options_to_score(model.pipeline.handler)
        results, failures = answer_all(model, list(truths), progress, options)
        scores = MeanAveragePrecision(truths, results).intervals()
        return Evaluation(len(truths), scores, ".3f", failures, warnings)

    def agreement(self, a: Any, b: Any) -> float:
        matched, count = matched_share(detections_in(a), detections_in(b), 0, self.score_tolerance)
        return matched / count if count else 1

    def score(
        self, folder: Path, labels: list[str], results: Mapping[Path, Any]
    ) -> dict[str, Interval]:
        truths = {
            p: t for p, t in read_boxes(folder, labels, lambda _: None).items() if p in results
        }
        answered = {path: each for path, each in results.items() if each is not None}
        scores = MeanAveragePrecision(truths, answered).intervals() if truths else {}
        return {f"{metric}, above min_score,": each for metric, each in scores.items()}

    def judge(
        self,
        folder: Path,
        labels: list[str],
        reference: dict[Path, Any],
        faster: dict[Path, Any],
        precision: str,
    ) -> Finding:
        truths = {
            p: t for p, t in read_boxes(folder, labels, lambda _: None).items() if p in faster
        }
        if sum(len(each.objects) for each in truths.values()) >= _FEWEST_OBJECTS:
            fp32, lower = (MeanAveragePrecision(truths, each) for each in (reference, faster))
            if fp32.value > 0.01:  # else the labels do not fit the model
                return Finding(
                    lower.value >= _MIN_SHARE_OF_MAP * fp32.value,
                    f"{_MIN_SHARE_OF_MAP:.0%} of fp32's mAP",
                    f"mAP on {len(truths)} held-out images: fp32 {fp32.value:.3f}, {precision} "
                    f"{lower.value:.3f}; paired difference {lower.minus(fp32).describe('+.3f')}",
                )
        pairs = [(detections_in(reference[p]), detections_in(faster[p])) for p in reference]
        matched, count = np.sum([matched_share(a, b, _SURE_SCORE) for a, b in pairs], axis=0)
        return Finding(
            count >= _FEWEST_OBJECTS and matched >= _MIN_AGREEMENT * count,
            f"{_MIN_AGREEMENT:.0%} agreement on at least {_FEWEST_OBJECTS} boxes",
            f"on {len(reference)} held-out images with no labels, {matched} of the {count} boxes "
            f"that {precision} or fp32 scores over {_SURE_SCORE} are found by the other too",
        )


TASK = Detection()
