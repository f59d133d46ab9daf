"""COCO's mean average precision, and how far two sets of boxes agree."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from servekit.common.errors import UserError
from servekit.common.intervals import Interval
from servekit.runtime.types import Json, NDArray
from servekit.tasks.detector.true_boxes import Truth
from servekit.tasks.score_shifts import Shift

_GROUPS = 16  # of images, each left out in turn for the interval
_SAME_OBJECT = 0.5  # IoU
_SCORE_SLACK = 0.2
_BEST_BOXES, _SAME_SCORE = 10, 0.05
_EDGE_SLACK = 0.01  # of the image's side


class Box(NamedTuple):
    label: str
    score: float
    box: Sequence[float]


def detections_in(result: Any) -> list[Box]:
    if isinstance(result, list):  # the stock format
        return [Box(k, d["score"], d[k]) for d in result for k in [_only_label(d)]]
    return [Box(each["label"], each["score"], each["box"]) for each in result["detections"]]


def _only_label(detection: Json) -> str:
    labels = [key for key in detection if key != "score"]
    if len(labels) != 1:
        raise KeyError("label")
    return labels[0]


def matched_share(
    a: Sequence[Box], b: Sequence[Box], sure: float = 0, tolerance: float = np.inf
) -> tuple[int, int]:
    """How many of both sides' boxes the other side has too, and how many there are. Only boxes that
    score `sure` count, and their match may score a little less. `tolerance` is for a Shift."""
    from scipy.optimize import linear_sum_assignment

    matched = count = 0
    for own, other in ((a, b), (b, a)):
        own = [each for each in own if each.score >= sure]
        other = [each for each in other if each.score >= sure - _SCORE_SLACK]
        is_same = [[_is_same(x, y, tolerance) for y in other] for x in own]
        table = np.reshape(is_same, (len(own), len(other)))
        matched += int(table[linear_sum_assignment(table, maximize=True)].sum())
        count += len(own)
    return matched, count


def _is_same(a: Box, b: Box, tolerance: float) -> bool:
    is_object = a.label == b.label and _iou(a, b) >= _SAME_OBJECT
    return is_object and Shift(a.label, a.score, b.score).distance <= tolerance


def share_of_best_boxes(a: Sequence[Box], b: Sequence[Box], size: Sequence[int]) -> float | None:
    """The share of each side's best boxes that the other side has too, with nearly the same edges
    and score. `b` may have been cut to its best. None if neither side has a box."""
    slack = np.tile(size, 2) * _EDGE_SLACK + 1

    def is_in(one: Box, others: Sequence[Box]) -> bool:
        return any(
            each.label == one.label
            and abs(each.score - one.score) <= _SAME_SCORE
            and (np.abs(np.subtract(each.box, one.box)) <= slack).all()
            for each in others
        )

    count = min(_BEST_BOXES, len(b) or _BEST_BOXES)
    found = [
        is_in(one, other)
        for own, other in ((a, b), (b, a))
        for one in sorted(own, key=lambda each: -each.score)[:count]
    ]
    return float(np.mean(found)) if found else None


def _iou(one: Box, two: Box) -> float:
    a, b = one.box, two.box
    both = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    either = sum((each[2] - each[0]) * (each[3] - each[1]) for each in (a, b)) - both
    return both / either if either else float(list(a) == list(b))


class MeanAveragePrecision:
    """An image with no result counts as one in which nothing was found."""

    def __init__(self, truths: Mapping[Path, Truth], results: Mapping[Path, Any]) -> None:
        names = sorted({each.label for truth in truths.values() for each in truth.objects})
        self._ids = {name: number for number, name in enumerate(names)}
        self._count, self._true, self._found = len(truths), list[Json](), list[Json]()
        for image, (path, truth) in enumerate(truths.items()):
            result = results.get(path, {"width": 1000, "height": 1000, "detections": []})
            size = result["width"], result["height"]
            if path in results and truth.size and not _same_shape(size, truth.size):
                raise UserError(
                    f"{path} is {size[0]} x {size[1]} as a viewer shows it, and its boxes are for "
                    f"{truth.size[0]} x {truth.size[1]}. Label the upright image, or remove its "
                    "EXIF rotation."
                )
            for each in truth.objects:
                box = (np.array(each.box) * np.tile(size, 2)).tolist()
                self._true.append(
                    self._row(image, each.label, box) | {"iscrowd": int(each.is_crowd)}
                )
            self._found += [
                self._row(image, label, box) | {"score": score}
                for label, score, box in detections_in(result)
                if label in self._ids
            ]

    @property
    def value(self) -> float:
        return float(self._whole[0])

    def intervals(self) -> dict[str, Interval]:
        return {
            name: _jackknife(self._whole[column], self._without_groups[:, column], least=0)
            for column, name in enumerate(("mAP", "mAP at IoU 0.5"))
        }

    def minus(self, other: "MeanAveragePrecision") -> Interval:
        parts = self._without_groups[:, 0] - other._without_groups[:, 0]
        return _jackknife(self.value - other.value, parts, least=-1)

    @cached_property
    def _whole(self) -> NDArray:
        return self._score(set(range(self._count)))

    @cached_property
    def _without_groups(self) -> NDArray:
        images = np.random.default_rng(0).permutation(self._count)
        groups = np.array_split(images, min(_GROUPS, self._count))
        return np.array([self._score(set(images.tolist()) - set(each)) for each in groups])

    def _score(self, images: set[int]) -> NDArray:
        from faster_coco_eval import COCO, COCOeval_faster

        def dataset(rows: list[Json]) -> Any:
            kept = [row for row in rows if row["image_id"] in images]
            return COCO(
                {
                    "images": [{"id": each} for each in sorted(images)],
                    "categories": [{"id": n, "name": name} for name, n in self._ids.items()],
                    "annotations": [row | {"id": number} for number, row in enumerate(kept, 1)],
                }
            )

        true, found = dataset(self._true), dataset(self._found)
        if not (true.anns and found.anns):
            return np.zeros(2)
        evaluation = COCOeval_faster(true, found, "bbox")
        evaluation.run()
        return np.array(evaluation.stats[:2]).clip(0)

    def _row(self, image: int, label: str, box: Sequence[float]) -> Json:
        width, height = box[2] - box[0], box[3] - box[1]
        place = {"bbox": [box[0], box[1], width, height], "area": width * height}
        return {"image_id": image, "category_id": self._ids[label], "iscrowd": 0} | place


def _same_shape(one: tuple[int, int], two: tuple[int, int]) -> bool:
    return math.isclose(one[0] * two[1], one[1] * two[0], rel_tol=0.02)


def _jackknife(value: float, without_groups: NDArray, least: float) -> Interval:
    from scipy.special import stdtrit

    if (count := len(without_groups)) < 2:
        return Interval(value=value)
    margin = stdtrit(count - 1, 0.975) * math.sqrt((count - 1) * np.var(without_groups))
    return Interval(value=value, low=max(least, value - margin), high=min(1, value + margin))
