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

    def has_independent_rows(self, engine: Engine) -> bool:
        """Whether two calls as one batch get the answers that they get apart."""
        other = [np.roll(each, each.size // 3 + 1) for each in self.inputs]
        try:
            apart = zip(engine.run(*self.inputs), engine.run(*other), strict=True)
            together = engine.run(*map(np.concatenate, zip(self.inputs, other, strict=True)))
            pairs = zip(together, map(np.concatenate, apart), strict=True)
            return all(distance(*pair) <= TOLERANCE["half"] for pair in pairs)
        except Exception:  # each library refuses a shape in its own way
            return False


def distance(output: NDArray, expected: NDArray) -> float:
    """The error relative to how much the expected values vary: 0 is equal, 1 is unrelated."""
    if output.shape != expected.shape or not np.isfinite(output).all():
        return float("inf")
    expected = expected.astype(np.float64)
    spread = np.linalg.norm(expected - expected.mean()) or np.linalg.norm(expected) or 1.0
    return float(np.linalg.norm(output - expected) / spread)
