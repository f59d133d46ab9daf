"""Runs a graph whose last output counts the indexes that were out of range."""

from servekit.runtime.engines import Engine
from servekit.runtime.types import NDArray


class CheckedIndexes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def run(self, *inputs: NDArray) -> list[NDArray]:
        *outputs, bad_indexes = self._engine.run(*inputs)
        if bad_indexes:
            raise IndexError("an index is out of range")
        return outputs
