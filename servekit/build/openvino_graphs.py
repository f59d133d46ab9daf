"""Making OpenVINO graphs: conversion from torch, normalisation inside the graph, and int8."""

import logging
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import openvino
import torch

from servekit.runtime.record import NetworkRecord
from servekit.runtime.types import NDArray


def from_torch(program: Path, record: NetworkRecord) -> Any:
    graph = openvino.convert_model(torch.export.load(program))
    if recipe := record.preprocess:
        # The converter leaves the image's sides open; fixed ones compile to faster code.
        sides = [recipe.height, recipe.width]
        image = [*sides, 3] if record.channels_last else [3, *sides]
        graph.reshape([record.fixed_batch or -1, *image])
    return with_normalisation(graph, record)


def with_normalisation(graph: Any, record: NetworkRecord) -> Any:
    """The graph with uint8 NHWC as its input, where the record has a recipe."""
    if record.preprocess is None:
        return graph
    return taking_pixels(graph, record.preprocess.mean, record.preprocess.std, record.channels_last)


def taking_pixels(
    graph: Any,
    mean: Sequence[float],
    std: Sequence[float],
    channels_last: bool = False,
    bgr: bool = False,
) -> Any:
    """The graph with uint8 RGB NHWC as its input. The arguments say what it took before."""
    builder = openvino.preprocess.PrePostProcessor(graph)
    image = builder.input(0)
    image.tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    layout = openvino.Layout("NHWC" if channels_last else "NCHW")
    image.model().set_layout(layout)
    # First, since arithmetic on interleaved channels is not vectorised.
    steps = image.preprocess().convert_layout(layout)
    if bgr:
        steps.reverse_channels()
    steps.convert_element_type(openvino.Type.f32)
    steps.mean([255 * value for value in mean]).scale([255 * value for value in std])
    return builder.build()


def to_int8(fp32: Path, batches: Sequence[NDArray]) -> Any:
    # NNCF imports this, which warns of a missing CUDA toolkit that we don't use.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    import nncf

    nncf.set_log_level(logging.ERROR)
    graph = openvino.Core().read_model(fp32)
    with redirect_stdout(StringIO()):  # its progress bars
        return nncf.quantize(graph, nncf.Dataset(batches), subset_size=len(batches))


def save_graph(graph: Any, path: Path) -> None:
    openvino.save_model(graph, path, compress_to_fp16=False)  # the default would halve fp32
