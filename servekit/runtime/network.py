"""A network as a handler sees it, on the engine that suits the machine it is loaded on."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from servekit.runtime import fitting
from servekit.runtime.clock import network_call
from servekit.runtime.engines import Engine, open_engine
from servekit.runtime.record import Device, NetworkRecord, Preprocess, Variant
from servekit.runtime.types import NDArray

log = logging.getLogger(__name__)

PROBE_FILE = "probe.npz"
# The most `distance` from the reference that still counts as the same network.
TOLERANCE = {"fp32": 0.01, "int8": 0.5}


class Network:
    def __init__(
        self, name: str, opener: Callable[[], Engine], record: NetworkRecord, description: str
    ) -> None:
        self._name = name
        self._opener = opener
        self._engine = opener()
        self._preprocess = record.preprocess
        self._description = description

    def __call__(self, *batches: NDArray) -> Any:
        """Run a batch. Returns an array, or a tuple of them when the network has several."""
        if self._preprocess and (batches[0].dtype != np.uint8 or batches[0].shape[3:] != (3,)):
            raise TypeError(
                "This network normalises images itself, so it takes uint8 of shape (batch, "
                f"height, width, 3), not {batches[0].dtype} of shape {batches[0].shape}."
            )
        with network_call(self._name):
            outputs = self._engine.run(*batches)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def fit(self, image: Image) -> NDArray:
        """The image resized and cropped as these weights expect."""
        return fitting.fit(image, self._recipe())

    @property
    def min_side(self) -> int:
        """The shortest side that `fit` needs."""
        return fitting.side_needed(self._recipe())

    def __str__(self) -> str:
        return self._description

    def _reopen(self) -> None:
        """Drop the buffers and compiled code that the engine keeps for the shapes it has met."""
        self._engine = self._opener()

    def _recipe(self) -> Preprocess:
        if self._preprocess is None:
            raise ValueError(
                "These weights don't say how to prepare an image. Give the network "
                "`preprocess: {size: ..., mean: [...], std: [...]}` in the model's YAML."
            )
        return self._preprocess


def distance(output: NDArray, expected: NDArray) -> float:
    """The error relative to how much the expected values vary: 0 is equal, 1 is unrelated."""
    if output.shape != expected.shape or not np.isfinite(output).all():
        return float("inf")
    expected = expected.astype(np.float64)
    spread = np.linalg.norm(expected - expected.mean()) or np.linalg.norm(expected) or 1.0
    return float(np.linalg.norm(output - expected) / spread)


def load_network(
    folder: Path, record: NetworkRecord, wanted: Device, threads: int, gpu: int | None
) -> Network:
    """`gpu` is the CUDA device that this process may use, if any."""

    def load(variant: Variant, device: str) -> Network:
        opener = partial(open_engine, folder, record, variant, threads, device)
        return Network(folder.name, opener, record, f"{variant} on {device}")

    if wanted != "cpu" and gpu is not None and record.reference.engine == "torch":
        return load(record.reference, f"cuda:{gpu}")
    if wanted == "cuda":
        raise RuntimeError(
            "The model's YAML says `device: cuda`, but this worker has no GPU, or its weights are "
            "ONNX, which runs on the CPU. Use `device: auto`."
        )
    network = load(record.tuned, "cpu")
    if record.tuned == record.reference or _answers_probe(network, folder, record.tuned):
        return network
    log.warning("%s answers wrongly on this CPU; using %s.", record.tuned, record.reference)
    return load(record.reference, "cpu")


def _answers_probe(network: Network, folder: Path, variant: Variant) -> bool:
    """An archive may be served on another kind of CPU than the one whose build checked it."""
    with np.load(folder / PROBE_FILE) as probe:
        output = network(*(probe[name] for name in probe if name != "output"))
        first = output[0] if isinstance(output, tuple) else output
        return distance(first, probe["output"]) <= TOLERANCE[variant.precision]
