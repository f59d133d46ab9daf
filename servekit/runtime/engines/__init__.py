"""Engines run a network's graph. Each imports its library only when it is opened."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from pydantic import BaseModel

from servekit.runtime.record import NetworkRecord, Variant
from servekit.runtime.types import NDArray


class Engine(Protocol):
    def run(self, *inputs: NDArray) -> list[NDArray]:
        """Run a batch. A network with `preprocess` in its record takes uint8 NHWC pixels."""


class Placement(BaseModel, frozen=True):
    """The threads and the GPU that a process may use for its networks."""

    threads: int  # for one call on the CPU
    streams: int = 1  # how many threads may call at once
    gpu: int | None = None


def open_engine(
    folder: Path, record: NetworkRecord, variant: Variant, threads: int, streams: int = 1
) -> Engine:
    """Open a variant of a network on the CPU."""
    if variant.engine == "torch":
        from servekit.runtime.engines.torch_engine import TorchEngine

        return adapted(TorchEngine(folder / variant.file, record, threads), record)
    from servekit.runtime.engines.openvino_engine import OpenVinoEngine

    engine = OpenVinoEngine(folder / variant.file, threads, streams, variant.precision == "bf16")
    return adapted(engine, record)


def has_bf16() -> bool:
    from servekit.runtime.engines.openvino_cache import core

    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def adapted(engine: Engine, record: NetworkRecord) -> Engine:
    """Wrap an engine in what its graph needs to take any batch and give only its own outputs."""
    from servekit.runtime.engines.checked_indexes import CheckedIndexes
    from servekit.runtime.engines.fixed_batch import FixedBatch

    engine = CheckedIndexes(engine) if record.checks_indexes else engine
    return FixedBatch(engine, record.fixed_batch) if record.fixed_batch else engine


def rows_in(arrays: Sequence[NDArray]) -> int | None:
    """Return the length of the arrays' first axis, or None if they disagree on it."""
    lengths = {len(array) if array.ndim else None for array in arrays}
    return lengths.pop() if len(lengths) == 1 else None
