"""An exported torch program on the CPU or CUDA: the reference that other engines must match."""

from pathlib import Path

import numpy as np
import torch
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_leaves

from servekit.runtime.record import NetworkRecord
from servekit.runtime.types import NDArray


class TorchEngine:
    def __init__(self, path: Path, record: NetworkRecord, threads: int, device: str) -> None:
        torch.set_num_threads(threads)
        self._module = move_to_device_pass(torch.export.load(path), device).module()
        self._record = record
        self._device = device
        if record.preprocess:
            self._mean = torch.tensor(record.preprocess.mean, device=device) * 255
            self._std = torch.tensor(record.preprocess.std, device=device) * 255

    @torch.inference_mode()
    def run(self, *inputs: NDArray) -> list[NDArray]:
        tensors = [torch.tensor(np.ascontiguousarray(each), device=self._device) for each in inputs]
        if self._record.preprocess:
            pixels = (tensors[0] - self._mean) / self._std
            tensors[0] = (
                pixels if self._record.channels_last else pixels.permute(0, 3, 1, 2).contiguous()
            )
        return [output.cpu().numpy() for output in tree_leaves(self._module(*tensors))]
