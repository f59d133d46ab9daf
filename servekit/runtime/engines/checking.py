"""Whether two engines run the same network."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from servekit.runtime.engines import Engine
from servekit.runtime.types import NDArray

PROBE_FILE = "probe.npz"
# The most `distance` from the reference that still counts as the same network.
TOLERANCE = {"fp32": 0.01, "half": 0.02, "int8": 0.5}


class Probe(NamedTuple):
    """One call that the handler made at the build, and the first output that it got."""

    inputs: list[NDArray]
    output: NDArray

    @classmethod
    def read(cls, folder: Path) -> "Probe":
        with np.load(folder / PROBE_FILE) as saved:
            return cls([saved[name] for name in saved if name != "output"], saved["output"])

    def write(self, folder: Path) -> None:
        np.savez_compressed(folder / PROBE_FILE, *self.inputs, output=self.output)

    def is_answered_by(self, engine: Engine, precision: str) -> bool:
        return distance(engine.run(*self.inputs)[0], self.output) <= TOLERANCE[precision]


def distance(output: NDArray, expected: NDArray) -> float:
    """The error relative to how much the expected values vary: 0 is equal, 1 is unrelated."""
    if output.shape != expected.shape or not np.isfinite(output).all():
        return float("inf")
    expected = expected.astype(np.float64)
    spread = np.linalg.norm(expected - expected.mean()) or np.linalg.norm(expected) or 1.0
    return float(np.linalg.norm(output - expected) / spread)
