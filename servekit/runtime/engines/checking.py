"""Checks that two ways of running a network give the same outputs."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from servekit.runtime.engines import Engine
from servekit.runtime.record import NetworkRecord, Variant
from servekit.runtime.types import NDArray

PROBE_FILE = "probe.npz"
# The largest `distance` from the reference at which outputs still count as the same.
TOLERANCE = {"fp32": 0.01, "half": 0.02, "bf16": 0.25, "int8": 0.5}
_MOST_BOXES = 1000  # a longer output has a row for each anchor, in a fixed order
_MATCHED_SHARE = 0.9


def probe_file(record: NetworkRecord, variant: Variant) -> str:
    return PROBE_FILE if variant == record.tuned else f"probe-{variant.precision}.npz"


class Probe(NamedTuple):
    """The inputs and the first output of one network call, recorded by the build."""

    inputs: list[NDArray]
    output: NDArray

    @classmethod
    def read(cls, folder: Path, file: str = PROBE_FILE) -> "Probe":
        with np.load(folder / file) as saved:
            return cls([saved[name] for name in saved if name != "output"], saved["output"])

    def write(self, folder: Path, file: str = PROBE_FILE) -> None:
        np.savez_compressed(folder / file, *self.inputs, output=self.output)

    def is_answered_by(self, engine: Engine, precision: str, has_boxes: bool = False) -> bool:
        output = engine.run(*self.inputs)[0]
        return distance(output, self.output, has_boxes) <= TOLERANCE[precision]

    def has_independent_rows(self, engine: Engine) -> bool:
        """Whether two calls get the same outputs in one batch as they do separately."""
        other = [np.roll(each, each.size // 3 + 1) for each in self.inputs]
        try:
            apart = [engine.run(*self.inputs), engine.run(*other)]
            together = engine.run(*map(np.concatenate, zip(self.inputs, other, strict=True)))
        except Exception:  # each library refuses a shape in its own way
            return False
        return rows_are_independent(together, apart, TOLERANCE["half"])


def rows_are_independent(
    together: Sequence[NDArray],
    apart: Sequence[Sequence[NDArray]],
    tolerance: float,
    *,
    allow_masked: bool = False,
) -> bool:
    """Whether rows got the same outputs in one batch as in separate calls.

    `together` holds the batch's outputs, cut to the rows to compare. `apart` holds the outputs of
    each separate call, in the order of those rows. A value that is not finite fails the check,
    unless `allow_masked` is set and both sides have it in the same place, as with masked logits.
    """
    for output, *pieces in zip(together, *apart, strict=True):
        if any(piece.ndim == 0 or piece.shape[1:] != output.shape[1:] for piece in pieces):
            return False
        expected = np.concatenate(pieces)
        if allow_masked:
            finite = np.isfinite(expected)
            if not (finite.any() and np.array_equal(finite, np.isfinite(output))):
                return False
            output, expected = output[finite], expected[finite]
        if not distance(output, expected) <= tolerance:  # the distance may be NaN
            return False
    return True


def distance(output: NDArray, expected: NDArray, has_boxes: bool = False) -> float:
    """Return the error relative to the expected values' spread: 0 is equal, 1 is unrelated."""
    if output.shape != expected.shape or not np.isfinite(output).all():
        return float("inf")
    expected = expected.astype(np.float64)
    spread = np.linalg.norm(expected - expected.mean()) or np.linalg.norm(expected) or 1.0
    error = float(np.linalg.norm(output - expected) / spread)
    if (
        has_boxes
        and error > TOLERANCE["fp32"]
        and output.ndim == 3
        and 1 < output.shape[1] <= _MOST_BOXES
    ):
        # The last boxes have the lowest scores, and rounding puts others in their place.
        best = expected[:, : math.ceil(_MATCHED_SHARE * expected.shape[1])]
        return min(error, distance(np.stack([*map(_nearest_rows, output, best)]), best))
    return error


def _nearest_rows(rows: NDArray, wanted: NDArray) -> NDArray:
    return rows[[np.square(rows - each).sum(axis=1).argmin() for each in wanted]]
