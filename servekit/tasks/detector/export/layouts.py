"""Telling a graph's layout from its outputs, and refusing values that would be misread."""

import numpy as np

from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.weights.graph_metadata import GraphMetadata
from servekit.runtime.types import NDArray
from servekit.tasks.detector.export.facts import Layout, Size

QUERIES = ("softmax queries", "sigmoid queries")
_LARGEST_SHARE = 2  # of the input's side. A box may stick out of the image.


def has_queries(outputs: list[NDArray]) -> bool:
    """Whether the first two outputs are each query's scores and its box, in either order."""
    shapes = [each.shape for each in outputs[:2] if each.ndim == 3]
    return len(shapes) == 2 and shapes[0][1] == shapes[1][1] and 4 in (shapes[0][2], shapes[1][2])


def find_layout(
    entry: NetworkEntry, outputs: list[NDArray], labels: int, size: Size, metadata: GraphMetadata
) -> Layout:
    """`outputs` have a row for each of some photos."""
    shapes = [[1, *each.shape[1:]] if each.ndim == 3 else list(each.shape) for each in outputs]
    found = None
    if has_queries(outputs):
        found = _queries(outputs[0], outputs[1], labels)
    elif outputs[0].ndim == 3:
        found = _rows(outputs, labels, size, metadata)
    if found is None:
        raise entry.error(
            "labels",
            f"there are {labels} labels, and no known layout then has the outputs {shapes}. Check "
            "the labels, and see the layouts in docs/detectors.md.",
        )
    layout, is_plausible = found
    if not is_plausible:
        raise entry.error(
            "weights",
            f"the outputs {shapes} have the shape of {layout.name}, but their boxes or scores are "
            "on another scale. Export the model with its box decoding and its sigmoid inside.",
        )
    if layout.unit is None:
        entry.say("the sample photos show no object, so the handler checks each image's boxes")
    return layout


def _queries(first: NDArray, second: NDArray, labels: int) -> tuple[Layout, bool] | None:
    """RF-DETR gives its boxes first, and has a sigmoid on each of its scores."""
    boxes_first = first.shape[2] == 4 and (second.shape[2] != 4 or not _are_shares(second))
    logits, boxes = (second, first) if boxes_first else (first, second)
    if logits.shape[2] == labels:
        return Layout("sigmoid queries", "shares", boxes_first), _are_shares(boxes)
    if logits.shape[2] == labels + 1 and not boxes_first:
        return Layout("softmax queries", "shares"), _are_shares(boxes)
    return None


def _rows(
    outputs: list[NDArray], labels: int, size: Size, metadata: GraphMetadata
) -> tuple[Layout, bool] | None:
    first, (_, down, across) = outputs[0], outputs[0].shape
    extras = metadata.keypoint_values
    if len(outputs) > 1 and outputs[1].ndim == 4 and metadata.task == "segment":
        extras = outputs[1].shape[1]  # a weight for each of the prototype masks
    if across == 6 + extras and np.isin(first[..., 5], range(labels)).all():
        return _final(first.reshape(-1, across), metadata)
    if down == 4 + labels + extras < across:
        name, rows = "yolo columns", first.transpose(0, 2, 1)
    elif across - extras in (4 + labels, 5 + labels):
        name, rows = "yolo rows" if across - extras == 4 + labels else "yolo with objectness", first
    else:
        return None
    scores = rows[..., 4 : rows.shape[2] - extras]
    is_plausible = scores.min() >= 0 and scores.max() <= 1
    if metadata.is_detr:
        return Layout("scored queries", "shares"), is_plausible and _are_shares(rows[..., :4])
    are_pixels = (rows[..., :2].max(axis=(0, 1)) > np.array(size) / 2).all()
    return Layout(name, has_extras=extras > 0), bool(is_plausible and are_pixels)


def _final(rows: NDArray, metadata: GraphMetadata) -> tuple[Layout, bool]:
    found = rows[rows[:, 4] > 0]
    has_scores = bool((found[:, 4] <= 1).all())
    if metadata.is_detr:
        return Layout("centred final", "shares"), has_scores and _are_shares(found[:, :4])
    if metadata.task:  # Ultralytics', which are corners in pixels
        return Layout("final"), has_scores
    if not len(found):
        return Layout("final", None), True
    # An untrained network's worst boxes may be inside out, but centres and sizes often look so.
    are_corners = (found[:, 2:4] >= found[:, :2]).all(axis=1).mean() > 0.9
    layout = Layout("final", "shares" if _are_shares(found[:, :4]) else "pixels")
    return layout, bool(has_scores and are_corners)


def _are_shares(boxes: NDArray) -> bool:
    return bool((boxes >= -1 / 2).all() and (boxes <= _LARGEST_SHARE).all())
