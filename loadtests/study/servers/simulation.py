"""A stand-in for a GPU: a batch takes a set time and no CPU, and batches take turns."""

import struct
import time
from pathlib import Path

import numpy as np
from filelock import lock_descriptor

from loadtests.study.servers.config import config
from servekit.runtime.engines.network import Network
from servekit.runtime.record import LABELS_FILE, NetworkRecord
from servekit.runtime.types import NDArray

SIMULATED = "simulated accelerator"
# Class n is the colour whose red, green and blue are light where n has the bits 4, 2 and 1.
COLOURS = [(r, g, b) for r in (32, 224) for g in (32, 224) for b in (32, 224)]


class SimulatedAccelerator:
    """Classifies an image by its central colour, so that a reply to the wrong client shows."""

    def __init__(self, classes: int) -> None:
        self._classes = classes
        self._busy_until = Path(config().scratch, "accelerator")
        self._busy_until.touch()

    def __call__(self, batch: NDArray) -> NDArray:
        for_batch, for_image = config().simulated_ms
        end = self._reserve((for_batch + for_image * len(batch)) / 1000)
        logits = np.zeros((len(batch), self._classes), np.float32)
        centres = batch[:, batch.shape[1] // 2, batch.shape[2] // 2]
        logits[np.arange(len(batch)), (centres > 127) @ [4, 2, 1]] = 20
        time.sleep(max(0.0, end - time.monotonic()))
        return logits

    def run(self, *inputs: NDArray) -> list[NDArray]:
        """The interface of servekit's engines."""
        return [self(inputs[0])]

    def _reserve(self, seconds: float) -> float:
        """Queue a batch, and return when it will end. The caller sleeps outside the lock, or the
        device would stay busy while that caller waits for a core."""
        with self._busy_until.open("r+b") as file:
            lock_descriptor(file.fileno())
            (free_from,) = struct.unpack("d", file.read().ljust(8, b"\0"))
            end: float = max(free_from, time.monotonic()) + seconds
            file.seek(0)
            file.write(struct.pack("d", end))
        return end


def load_network(folder: Path, record: NetworkRecord, *_: object) -> Network:
    """Replaces the runtime's `load_network` in the study's copy of an archive."""
    device = SimulatedAccelerator(len((folder / LABELS_FILE).read_bytes().splitlines()))
    return Network(folder.name, lambda: device, record, SIMULATED)
