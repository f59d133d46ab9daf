"""The memory that a model's networks take as they run, which its warm-up measures."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from servekit.runtime.allocator import release_freed_memory
from servekit.runtime.memory import anonymous_bytes

_FILE = ".working-memory.json"
_SAMPLE_SECONDS = 0.002


class WorkingMemory(BaseModel):
    """The most that a worker grew by, for its example alone and in a full batch."""

    format: Literal[1] = 1
    alone: int = 0
    in_batch: int = 0
    batch_size: int = 1
    kept_share: float = 0  # of that growth, what the engines hold between batches

    @classmethod
    def measure(cls, run: Callable[[int], None], batch_size: int) -> Self:
        """`run` answers a batch of this many examples."""
        before = anonymous_bytes()
        alone, in_batch = (_peak_during(run, count) - before for count in (1, batch_size))
        in_batch = max(alone, in_batch)
        release_freed_memory()
        kept = (anonymous_bytes() - before) / max(1, in_batch)
        return cls(alone=alone, in_batch=in_batch, batch_size=batch_size, kept_share=kept)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        with suppress(OSError, ValueError):  # missing, torn or of another format
            return cls.model_validate_json((folder / _FILE).read_bytes())
        return None

    def save(self, folder: Path) -> None:
        with suppress(OSError):  # the next worker then measures again
            (folder / _FILE).write_text(self.model_dump_json())

    def of_batch(self, count: int) -> float:
        share = (count - 1) / max(1, self.batch_size - 1)
        return self.alone + share * (self.in_batch - self.alone)


def _peak_during(run: Callable[[int], None], count: int) -> int:
    sizes, done = [anonymous_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            sizes.append(anonymous_bytes())

    (sampler := threading.Thread(target=sample)).start()
    try:
        run(count)
    finally:
        done.set()
        sampler.join()
    return max(*sizes, anonymous_bytes())
