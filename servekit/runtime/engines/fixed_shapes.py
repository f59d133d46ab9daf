"""Runs a network that gets many shapes, such as OCR's, with one engine for each shape.

ONNX Runtime's CUDA provider keeps the plans of its last input's shape only, and planning takes far
longer than running. So each height and width gets its own engine, and one batch size.
"""

from collections.abc import Callable

from servekit.runtime.engines import Engine
from servekit.runtime.engines.fixed_batch import FixedBatch
from servekit.runtime.types import NDArray

_BATCH_PIXELS = 48 * 4096  # a GPU runs this many in little more time than it takes to start
_MOST_ROWS = 32
_MOST_ENGINES = 64


class FixedShapes:
    def __init__(self, opener: Callable[[], Engine]) -> None:
        self._opener = opener
        self._engines: dict[tuple[int, ...], Engine] = {}  # the least recently used first

    def run(self, *inputs: NDArray) -> list[NDArray]:
        try:
            return self._engine_for(*inputs[0].shape[1:3]).run(*inputs)
        except MemoryError:  # each engine keeps its own buffers
            self._engines.clear()
        return self._engine_for(*inputs[0].shape[1:3]).run(*inputs)

    def _engine_for(self, height: int, width: int) -> Engine:
        rows = max(1, min(_MOST_ROWS, _BATCH_PIXELS // (height * width)))
        engine = self._engines.pop((height, width), None) or FixedBatch(self._opener(), rows)
        if len(self._engines) >= _MOST_ENGINES:
            del self._engines[next(iter(self._engines))]
        self._engines[height, width] = engine
        return engine
