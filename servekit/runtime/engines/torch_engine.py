"""An exported torch program: the reference that other engines must match."""

from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from servekit.runtime.engines.torch_programs import SCRIPT_SUFFIX, open_program, open_script
from servekit.runtime.record import NetworkRecord
from servekit.runtime.types import NDArray


class TorchEngine:
    def __init__(
        self, path: Path, record: NetworkRecord, threads: int, device: str = "cpu"
    ) -> None:
        torch.set_num_threads(threads)
        if record.scripted and record.signature:
            names = [spec.own_name for spec in record.signature.inputs]
            self._module, self._call = open_script(path.with_suffix(SCRIPT_SUFFIX), names, device)
        else:
            self._module, self._call = open_program(path, device)
        self._record = record
        self._layout = torch.contiguous_format
        if record.preprocess:
            self._mean = torch.tensor(record.preprocess.mean, device=device) * 255
            self._std = torch.tensor(record.preprocess.std, device=device) * 255

    @torch.inference_mode()
    def run(self, *inputs: NDArray) -> list[NDArray]:
        tensors = [torch.tensor(np.asarray(each, order="C")) for each in inputs]
        return [output.detach().numpy() for output in self._forward(tensors)]

    def _forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        first, *others = tensors
        if self._record.preprocess:
            first = (first - self._mean) / self._std
            if not self._record.channels_last:
                first = first.permute(0, 3, 1, 2).contiguous(memory_format=self._layout)
        leaves = tree_leaves(self._call([first, *others]))
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
