"""Reading one image's boxes from each layout of a detector's outputs."""

from typing import Any, NamedTuple

import numpy as np
from cv2.dnn import NMSBoxesBatched

from servekit.runtime import HandlerError, NDArray

_MOST_CANDIDATES = 5000  # for the search for duplicates, whose time grows with their square
_LARGEST_SHARE = 2  # of the input's side. A box may stick out of the image.


class Found(NamedTuple):
    boxes: NDArray  # left, top, right and bottom, in the input's pixels
    scores: NDArray
    classes: NDArray
    may_overlap: bool = False  # whether one object may have many boxes

    def only(self, rows: Any) -> "Found":
        return Found(self.boxes[rows], self.scores[rows], self.classes[rows], self.may_overlap)


class Layout(NamedTuple):
    """What the build found out about a network's outputs. docs/detectors.md lists the names."""

    name: str
    unit: str | None = "pixels"  # of the boxes, or "shares". None if the build saw no box.
    boxes_first: bool = False  # for queries, whose boxes and scores are two outputs

    def decode(self, outputs: tuple[NDArray, ...], size: tuple[int, int], labels: int) -> Found:
        first, *others = (each.astype(np.float64) for each in outputs[:2])
        if np.isnan(first).any():  # or min_score would pass this off as "no object"
            raise ValueError("The network's output is not a number.")
        if self.name.endswith("final"):
            found = self._final(first, labels)
        elif self.name in ("softmax queries", "sigmoid queries"):
            found = self._queries(*((others[0], first) if self.boxes_first else (first, others[0])))
        else:
            rows = first.T if self.name == "yolo columns" else first
            has_objectness = self.name == "yolo with objectness"
            scores = rows[:, 4 + has_objectness :][:, :labels]  # masks or keypoints may follow
            found = _best_class(_corners(rows), scores * (rows[:, 4:5] if has_objectness else 1))
            found = found._replace(may_overlap=self.name != "scored queries")
        if (self.unit or _unit_of(found)) == "shares":
            return found._replace(boxes=found.boxes * np.tile(size, 2))
        return found

    def _final(self, rows: NDArray, labels: int) -> Found:
        """A row is a box, its score and its class. Rows that score 0 are padding."""
        rows = rows[rows[:, 4] > 0]
        if (rows[:, 4] > 1).any() or not np.isin(rows[:, 5], range(labels)).all():
            raise _misread(f"a score from 0 to 1, and a class from 0 to {labels - 1}")
        boxes = _corners(rows) if self.name == "centred final" else rows[:, :4]
        return Found(boxes, rows[:, 4], rows[:, 5].astype(int))

    def _queries(self, logits: NDArray, centred: NDArray) -> Found:
        boxes = _corners(centred)
        if self.name == "softmax queries":  # the last class is "no object"
            weights = np.exp(logits - logits.max(axis=1, keepdims=True))
            return _best_class(boxes, (weights / weights.sum(axis=1, keepdims=True))[:, :-1])
        scores = np.exp(-np.logaddexp(0, -logits))  # a query may then have several labels
        queries, classes = np.indices(scores.shape).reshape(2, -1)
        return Found(boxes[queries], scores.reshape(-1), classes)


def _unit_of(found: Found) -> str:
    """Check boxes that the build could not, and tell their unit. No object is two pixels large."""
    if (found.boxes[:, 2:] < found.boxes[:, :2]).any():
        raise _misread("a box's left, top, right and bottom")
    return "shares" if (found.boxes <= _LARGEST_SHARE).all() else "pixels"


def _misread(expected: str) -> HandlerError:
    return HandlerError(
        f"A row of the network's output does not hold {expected}. Export the model in one of the "
        "layouts of docs/detectors.md."
    )


def suppress_overlaps(found: Found, max_overlap: float) -> Found:
    """Drop each box that overlaps a better one of its class. `found` has the best first."""
    found = found.only(slice(_MOST_CANDIDATES))
    corners_and_sizes = np.c_[found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]]
    arguments = (each.tolist() for each in (corners_and_sizes, found.scores, found.classes))
    boxes, scores, classes = arguments
    return found.only(
        np.sort(np.array(NMSBoxesBatched(boxes, scores, classes, 0, max_overlap), int))
    )


def _best_class(boxes: NDArray, scores: NDArray) -> Found:
    return Found(boxes, scores.max(axis=1), scores.argmax(axis=1))


def _corners(centred: NDArray) -> NDArray:
    centres, sizes = centred[:, :2], centred[:, 2:4]
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)
