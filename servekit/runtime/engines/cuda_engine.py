"""Runs a torch network on a GPU. All but pinned memory and CUDA graphs also runs on a CPU."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from servekit.runtime.engines.checking import TOLERANCE, distance
from servekit.runtime.engines.halving import is_out_of_memory
from servekit.runtime.engines.torch_engine import TorchEngine
from servekit.runtime.record import GpuOptions, NetworkRecord
from servekit.runtime.types import NDArray

log = logging.getLogger(__name__)

# In larger batches, launching kernels takes little of the time, and each graph holds memory.
GRAPH_BATCHES = (1, 2, 4, 8, 16, 32)


class _Graph(NamedTuple):
    replay: Callable[[], None]
    pixels: torch.Tensor
    outputs: list[torch.Tensor]


class CudaEngine(TorchEngine):
    def __init__(self, path: Path, record: NetworkRecord, threads: int, device: str) -> None:
        super().__init__(path, record, threads, device)
        self._device = torch.device(device)
        self._half = self.takes_jpegs = False
        self._graphs: dict[int, _Graph] = {}  # by batch size, rising
        self._staging: dict[int, torch.Tensor] = {}  # by input
        self._running = threading.Lock()  # the staging buffers and the graphs serve one call

    def speed_up(self, options: GpuOptions, example: Sequence[NDArray]) -> list[str]:
        """Turn on each wanted speed-up that keeps plain fp32's outputs, and return their names."""
        takes_images = self._record.preprocess is not None and len(example) == 1
        calls = [example]
        if takes_images and not self._record.fixed_batch:
            # Rows that differ, in a batch that fills each graph and one that needs padding.
            sizes = (*GRAPH_BATCHES, 3) if options.graphs else (1, 3)
            calls = [
                [np.stack([np.roll(example[0][0], 7 * n, 1) for n in range(size)])]
                for size in sizes
            ]
        elif options.graphs:
            log.warning("CUDA graphs are off: they need one image input of any batch size.")
        expected = []
        for call in calls:
            with suppress(RuntimeError, AssertionError, MemoryError):  # too large a batch
                expected.append((call, self.run(*call)))
        switches = {
            "channels-last": (takes_images, self._use_channels_last),
            "half": (options.half, self._use_half),
            "graphs": (options.graphs and len(calls) > 1, lambda on: self._use_graphs(on, example)),
        }
        kept = []
        for name, (is_wanted, switch) in switches.items():
            if not (is_wanted and expected):
                continue
            try:
                switch(True)
                problem = self._difference(expected)
            except (RuntimeError, AssertionError, MemoryError) as error:
                problem = str(error).strip().partition("\n")[0]
            if problem:
                switch(False)
                log.warning("%s is off for this network: %s", name, problem)
            else:
                kept.append(name)
        if options.decode:
            self.takes_jpegs = self._can_decode(example)
        return kept + ["JPEG decoding"] * self.takes_jpegs

    def _can_decode(self, example: Sequence[NDArray]) -> bool:
        problem: str | None = "it needs one image input of any batch size"
        if (
            (recipe := self._record.preprocess)
            and len(example) == 1
            and not self._record.fixed_batch
        ):
            try:
                from servekit.runtime.engines.device_jpegs import difference_from_cpu

                problem = difference_from_cpu(example[0][0], recipe, self._device)
            except (RuntimeError, ImportError, MemoryError) as error:
                problem = str(error).strip().partition("\n")[0]
        if problem:
            log.warning("JPEG decoding on the GPU is off for this network: %s", problem)
        return not problem

    @torch.inference_mode()
    def run(self, *inputs: NDArray) -> list[NDArray]:
        with self._running:
            try:
                return self._run(inputs)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                reason = str(error)
            # Only after the except block is the traceback gone, with the tensors that it held.
            torch.cuda.empty_cache()
            raise MemoryError(reason)

    def _run(self, inputs: Sequence[NDArray]) -> list[NDArray]:
        if self.takes_jpegs and self._record.preprocess and inputs[0].ndim == 1:
            from servekit.runtime.engines.device_jpegs import decode_and_fit

            staged = [decode_and_fit(inputs[0], inputs[1], self._record.preprocess, self._device)]
        else:
            staged = [self._stage(number, np.asarray(each)) for number, each in enumerate(inputs)]
        if graph := self._graph_for(staged[0]):
            rows = len(staged[0])
            graph.pixels[:rows].copy_(staged[0], non_blocking=True)
            graph.replay()
            outputs = [output[:rows] for output in graph.outputs]
        else:
            outputs = self._forward([each.to(self._device, non_blocking=True) for each in staged])
        # This waits for the device, so the staging buffers are free again.
        return [output.to("cpu", copy=True).numpy() for output in outputs]

    def _forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        # A graph can't be captured with autocast's cache on.
        with torch.autocast(self._device.type, torch.float16, self._half, cache_enabled=False):
            outputs = super()._forward(tensors)
        return [o.float() if self._half and o.dtype == torch.float16 else o for o in outputs]

    def _stage(self, number: int, array: NDArray) -> torch.Tensor:
        """Copy an array into pinned memory, which the GPU reads directly."""
        if number not in self._staging or len(self._staging[number]) < array.nbytes:
            pinned = self._device.type == "cuda"
            self._staging[number] = torch.empty(array.nbytes, dtype=torch.uint8, pin_memory=pinned)
        dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
        tensor = self._staging[number][: array.nbytes].view(dtype).view(array.shape)
        tensor.numpy()[...] = array
        return tensor

    def _graph_for(self, pixels: torch.Tensor) -> _Graph | None:
        fitting = (graph for size, graph in self._graphs.items() if size >= len(pixels))
        return next((each for each in fitting if each.pixels.shape[1:] == pixels.shape[1:]), None)

    def _difference(
        self, expected: Sequence[tuple[Sequence[NDArray], list[NDArray]]]
    ) -> str | None:
        error = max(
            distance(output, wanted, self._record.has_boxes)
            for call, outputs in expected
            for output, wanted in zip(self.run(*call), outputs, strict=True)
        )
        is_close = error <= TOLERANCE["half" if self._half else "fp32"]
        return None if is_close else f"its answers differ from fp32's by {error:.3f}"

    def _use_channels_last(self, on: bool) -> None:
        self._layout = torch.channels_last if on else torch.contiguous_format
        for weights in self._module.parameters():
            if weights.ndim == 4:
                weights.data = weights.data.to(memory_format=self._layout)

    def _use_half(self, on: bool) -> None:
        self._half = on
        # Exporting `x.float()` adds an assertion that x is float32, which autocast makes false.
        for part in self._module.modules():
            if isinstance(part, torch.fx.GraphModule):
                check = torch.ops.aten._assert_tensor_metadata.default
                for node in part.graph.find_nodes(op="call_function", target=check):
                    part.graph.erase_node(node)
                part.recompile()

    @torch.inference_mode()
    def _use_graphs(self, on: bool, example: Sequence[NDArray]) -> None:
        self._graphs = {}
        if not on:
            return
        if self._device.type != "cuda":
            raise RuntimeError("graphs need CUDA")
        with torch.cuda.device(self._device):
            # One pool is enough, as each graph's outputs are copied out before another runs.
            pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
            for size in reversed(GRAPH_BATCHES):
                shape = (size, *example[0].shape[1:])
                pixels = torch.zeros(shape, dtype=torch.uint8, device=self._device)
                stream.wait_stream(torch.cuda.current_stream())
                # torch.cuda.graph does not restore the stream if a capture fails, so this does.
                with torch.cuda.stream(stream):
                    self._forward([pixels])  # libraries set themselves up on a first call
                    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, stream):
                        outputs = self._forward([pixels])
                self._graphs = {size: _Graph(graph.replay, pixels, outputs)} | self._graphs
