"""Runs ONNX weights on a GPU with ONNX Runtime. The build has put normalisation in the graph."""

from pathlib import Path

import numpy as np
import onnxruntime

from servekit.runtime.engines.halving import is_out_of_memory
from servekit.runtime.types import NDArray

CUDA_PROVIDER = "CUDAExecutionProvider"


class OnnxEngine:
    def __init__(self, path: Path, threads: int, gpu: int | None) -> None:
        """With no `gpu`, the engine runs on the CPU, for tests."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        provider: tuple[str, dict[str, object]] = "CPUExecutionProvider", {}
        if gpu is not None:
            onnxruntime.preload_dlls()  # the CUDA libraries that torch installed
            # The default times every algorithm for each new shape, and OCR has many.
            provider = CUDA_PROVIDER, {"device_id": gpu, "cudnn_conv_algo_search": "HEURISTIC"}
            provider[1]["arena_extend_strategy"] = "kSameAsRequested"  # each shape has an engine
        self._session = onnxruntime.InferenceSession(str(path), options, providers=[provider])
        self._session.disable_fallback()  # or it would move to the CPU after an error
        if provider[0] not in self._session.get_providers():
            raise RuntimeError("ONNX Runtime could not start CUDA; its build must match torch's")
        self._names = [each.name for each in self._session.get_inputs()]

    def run(self, *inputs: NDArray) -> list[NDArray]:
        feed = {n: np.asarray(each, order="C") for n, each in zip(self._names, inputs, strict=True)}
        try:
            return list(self._session.run(None, feed))
        except Exception as error:
            if is_out_of_memory(error):
                raise MemoryError(str(error)) from None
            raise RuntimeError(str(error)) from None  # its exceptions share no base class
