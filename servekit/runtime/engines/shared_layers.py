"""Runs networks that begin alike on the CPU, so that their common layers run once an image."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path

import numpy as np

from servekit.runtime.engines import Engine, Placement, adapted, has_bf16
from servekit.runtime.engines.checking import Probe
from servekit.runtime.engines.network import Network
from servekit.runtime.engines.verdict import earlier_verdict, save_verdict
from servekit.runtime.record import NETWORKS_DIR, PIXELS, Record, SharedLayers
from servekit.runtime.types import NDArray, Tensors

log = logging.getLogger(__name__)

_SAMPLE_STRIDE = 997  # a few of an image's bytes find the rows that it may equal

# By network group and sample: the tensors that are known for each image.
_known: ContextVar[dict[tuple[int, bytes], list[Tensors]] | None] = ContextVar(
    "known", default=None
)


@contextmanager
def remembering_layers() -> Iterator[None]:
    """Keep the shared layers' outputs for one block, and no longer."""
    token = _known.set({})
    try:
        yield
    finally:
        _known.reset(token)


class Segments:
    def __init__(self, folder: Path, layers: SharedLayers, placement: Placement) -> None:
        from servekit.runtime.engines.openvino_engine import OpenVinoEngine

        self._layers = layers
        in_bf16 = layers.variant.precision == "bf16" and has_bf16()
        self._engines = {
            name: OpenVinoEngine(
                folder / f"{name}.xml", placement.threads, placement.streams, in_bf16
            )
            for name in layers.segments
        }
        self._makers = {key: name for name, each in layers.segments.items() for key in each.outputs}

    def engine_of(self, network: str) -> Engine:
        return _Branch(self, self._layers.ends[network])

    def run(self, segment: str, rows: list[Tensors]) -> list[NDArray]:
        """Run a segment, after whichever earlier ones these images have not been through."""
        inputs = self._layers.segments[segment].inputs
        for key in inputs:
            if lacking := [row for row in rows if key not in row]:
                names = self._layers.segments[self._makers[key]].outputs
                for name, batch in zip(names, self.run(self._makers[key], lacking), strict=True):
                    for row, tensor in zip(lacking, batch, strict=True):
                        row[name] = tensor
        return self._engines[segment].run(*(np.stack([row[key] for row in rows]) for key in inputs))


class _Branch:
    def __init__(self, segments: Segments, end: str) -> None:
        self._segments, self._end = segments, end

    def run(self, *inputs: NDArray) -> list[NDArray]:
        return self._segments.run(self._end, [self._tensors_of(image) for image in inputs[0]])

    def _tensors_of(self, image: NDArray) -> Tensors:
        if (known := _known.get()) is None:
            return {PIXELS: image}
        alike = known.setdefault((id(self._segments), image.flat[::_SAMPLE_STRIDE].tobytes()), [])
        for row in alike:
            if np.array_equal(row[PIXELS], image):
                return row
        alike.append({PIXELS: image.copy()})  # a handler may go on to change its batch
        return alike[-1]


def load_sharing(folder: Path, record: Record, placement: Placement) -> dict[str, Network]:
    """The networks whose shared form answers rightly on this CPU."""
    networks = {}
    for group, layers in record.shared_layers.items():
        place, variant = folder / NETWORKS_DIR / group, layers.variant
        if (passed := earlier_verdict(place, variant)) is False:
            continue
        segments = Segments(place, layers, placement)
        engines = {n: adapted(segments.engine_of(n), record.networks[n]) for n in layers.ends}
        if passed is None:
            passed = all(
                Probe.read(folder / NETWORKS_DIR / name).is_answered_by(engine, variant.precision)
                for name, engine in engines.items()
            )
            save_verdict(place, variant, passed)
        if not passed:
            log.warning("The shared layers answer wrongly on this CPU, so each network runs whole.")
            continue
        for name in engines:
            networks[name] = Network(
                name,
                partial(engines.__getitem__, name),
                record.networks[name],
                f"{variant} on cpu, with shared layers",
                cpu_variant=variant,
                threads=placement.threads,
            )
    return networks
