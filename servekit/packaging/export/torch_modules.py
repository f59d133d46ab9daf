"""Exporting a torch module as a program that takes any batch, and if need be any size of image."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from servekit.packaging.export.variants import TORCH_FP32
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.runtime.messages import first_line
from servekit.runtime.record import NetworkRecord


def export_module(
    entry: NetworkEntry, module: torch.nn.Module, record: NetworkRecord, folder: Path
) -> Any:
    recipe = record.preprocess
    assert recipe
    module, sides = module.eval().float(), (2, 3) if record.any_size else ()

    def export(batch: int) -> Any:
        example = torch.zeros(batch, recipe.depth, recipe.height, recipe.width)
        free = dict.fromkeys((0, *sides) if batch > 1 else sides, torch.export.Dim.DYNAMIC)
        with _keeping_sizes_free() if sides else nullcontext():
            program = torch.export.export(module, (example,), dynamic_shapes=(free,))
        if sides:  # the code may have fixed a size further in, and then only a run tells
            with torch.inference_mode():
                program.module()(example[:1, :, : recipe.height * 3 // 4, : recipe.height // 2])
        return program

    try:
        program = export(2)  # torch would fix a batch of 1
    except Exception:  # each library raises its own
        try:
            program, record.fixed_batch = export(1), 1
        except Exception as error:
            size = "for any size" if sides else f"at {recipe.height} x {recipe.width}"
            raise entry.error(
                "weights",
                f"torch can't export this network {size} ({first_line(error)}). "
                f"{'Set' if sides else 'Check'} preprocess.size, or export it yourself as .pt2 or "
                "ONNX.",
            ) from None
        entry.say("inferred: the network's code fixes the batch, so it takes one image at a time")
    torch.export.save(program, folder / TORCH_FP32.file)
    return program


@contextmanager
def _keeping_sizes_free() -> Iterator[None]:
    """Replace two functions that fix any size that they are given. Deformable DETR uses both."""
    as_tensor = torch.as_tensor

    def linspace(start: Any, end: Any, steps: Any, **keys: Any) -> Any:
        places = torch.arange(steps, **keys)
        return start + places * (end - start) / places[-1].clamp(min=1)

    def from_list(data: Any, *more: Any, **keys: Any) -> Any:
        return (torch.tensor if isinstance(data, list) else as_tensor)(data, *more, **keys)

    with patch.object(torch, "linspace", linspace), patch.object(torch, "as_tensor", from_list):
        yield
