"""OpenVINO on the CPU. The build has put normalisation inside the graph."""

from pathlib import Path

import numpy as np
import openvino

from servekit.runtime.types import NDArray


class OpenVinoEngine:
    def __init__(self, path: Path, threads: int) -> None:
        settings = {
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": 1,
            # Left alone, newer CPUs quietly compute in bfloat16.
            "INFERENCE_PRECISION_HINT": "f32",
            # Every worker would pin itself to the same first core.
            "ENABLE_CPU_PINNING": False,
        }
        self._request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()

    def run(self, *inputs: NDArray) -> list[NDArray]:
        batches = [np.ascontiguousarray(batch) for batch in inputs]
        return list(self._request.infer(batches, share_inputs=True).to_tuple())
