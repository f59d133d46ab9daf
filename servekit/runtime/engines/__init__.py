"""Engines run a network's graph. Each imports its library only when it is opened."""

from pathlib import Path
from typing import Protocol

from servekit.runtime.record import NetworkRecord, Variant
from servekit.runtime.types import NDArray


class Engine(Protocol):
    def run(self, *inputs: NDArray) -> list[NDArray]:
        """Batches in, batches out. With `preprocess` in its record, a network takes uint8 NHWC."""


def open_engine(
    folder: Path, record: NetworkRecord, variant: Variant, threads: int, device: str = "cpu"
) -> Engine:
    engine: Engine
    if variant.engine == "torch":
        from servekit.runtime.engines.torch_engine import TorchEngine

        engine = TorchEngine(folder / variant.file, record, threads, device)
    else:
        from servekit.runtime.engines.openvino_engine import OpenVinoEngine

        engine = OpenVinoEngine(folder / variant.file, threads)
    if record.fixed_batch:
        from servekit.runtime.engines.fixed_batch import FixedBatch

        return FixedBatch(engine, record.fixed_batch)
    return engine
