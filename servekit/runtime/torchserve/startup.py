"""Starts a model in a worker's process, where setting torch's threads and malloc is safe."""

import os
import sys
import weakref
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from servekit.runtime.allocator import keep_freed_memory
from servekit.runtime.engines.verdict import has_started_before
from servekit.runtime.handlers.importing import forget_modules
from servekit.runtime.loader import assemble, networks_for_worker, threads_for
from servekit.runtime.memory import anonymous_bytes
from servekit.runtime.pipeline import Pipeline
from servekit.runtime.record import EXAMPLE_FILE, Record
from servekit.runtime.torchserve.working_memory import WorkingMemory
from servekit.runtime.worker_local import is_own_process


@dataclass
class Started:
    pipeline: Pipeline
    working: WorkingMemory
    loaded_bytes: int  # the process's size before its first request
    largest_batch: int = 0  # the most requests that one batch has answered

    def working_bytes(self, count: int) -> float:
        """What a batch of this many would add to the process, beyond what it has kept."""
        kept = 0.0
        if is_own_process():
            kept = anonymous_bytes() - self.loaded_bytes
        elif self.largest_batch:  # the process's size follows the other models too
            kept = self.working.kept_share * self.working.of_batch(self.largest_batch)
        return max(0, self.working.of_batch(count) - kept)


def start_worker(
    folder: Path, record: Record, workers: int, gpu: int | None, timeout: float
) -> Started:
    _limit_torch_threads(threads_for(record, workers))
    pipeline = assemble(folder, record, networks_for_worker(folder, record, workers, gpu, timeout))
    if not is_own_process():  # the process outlives the model
        weakref.finalize(pipeline.handler, forget_modules, type(pipeline.handler).__module__)
    keep_freed_memory()  # after loading, whose buffers are not needed again
    loaded_bytes = anonymous_bytes()
    if not (has_started_before() and (working := WorkingMemory.read(folder))):
        if not is_own_process():
            raise RuntimeError(
                f"The working memory of model {record.name} is not known, and a shared process "
                "can't measure it. The server will load the model in a process of its own."
            )
        warm_up = partial(pipeline.warm_up, (folder / EXAMPLE_FILE).read_bytes())
        (working := WorkingMemory.measure(warm_up, record.batch_size)).save(folder)
    return Started(pipeline, working, loaded_bytes)


def _limit_torch_threads(threads: int) -> None:
    """Set the threads for a handler that uses torch, without importing torch for the others."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
    else:
        os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))
