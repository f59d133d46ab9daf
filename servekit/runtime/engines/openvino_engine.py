"""Runs a network on the CPU with OpenVINO. The build has put normalisation in the graph."""

import mmap
import threading
from pathlib import Path

import numpy as np

from servekit.runtime.allocator import release_freed_memory
from servekit.runtime.engines import rows_in
from servekit.runtime.engines.openvino_cache import compile_graph
from servekit.runtime.types import NDArray

_MAX_RELEASES = 16  # a tensor model may see a new batch size in every call


class OpenVinoEngine:
    def __init__(self, path: Path, threads: int, streams: int, in_bf16: bool = False) -> None:
        settings = {
            "INFERENCE_NUM_THREADS": threads * streams,
            "NUM_STREAMS": streams,  # streams share one copy of the weights
            # By default, newer CPUs quietly compute in bfloat16.
            "INFERENCE_PRECISION_HINT": "bf16" if in_bf16 else "f32",
            # Every worker would pin itself to the same first core.
            "ENABLE_CPU_PINNING": False,
        }
        if streams > 1:
            settings["ENABLE_HYPER_THREADING"] = True  # as the count of cores includes them
        self._compiled = compile_graph(path, settings)
        self._per_thread = threading.local()
        self._batch_sizes: set[int | None] = set()

    def run(self, *inputs: NDArray) -> list[NDArray]:
        batches = [np.asarray(batch, order="C") for batch in inputs]
        if not hasattr(self._per_thread, "request"):
            self._per_thread.request = self._compiled.model.create_infer_request()
        outputs = self._per_thread.request.infer(batches, share_inputs=True).to_tuple()
        size = rows_in(batches)
        if size not in self._batch_sizes and len(self._batch_sizes) < _MAX_RELEASES:
            self._batch_sizes.add(size)
            self._release_memory()
        return list(outputs)

    def _release_memory(self) -> None:
        """For each new batch size OpenVINO compiles code, and reads the mapped weights to copy them
        into its own layout. Pages that it still needs afterwards fault back in."""
        if self._compiled.file:
            self._compiled.file.madvise(mmap.MADV_DONTNEED)
        release_freed_memory()
