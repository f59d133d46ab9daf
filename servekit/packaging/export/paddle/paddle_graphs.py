"""Converting a PaddleOCR detector or recogniser to the graphs that the OCR handler runs.

Both take uint8 RGB of shape (batch, height, width, 3). Nothing here depends on a node's name, since
each export of these networks names its nodes differently.
"""

import json
from pathlib import Path
from typing import Any, get_args

import onnx

from servekit.packaging.export import onnx_graphs, openvino_graphs
from servekit.packaging.export.paddle.detector_head import with_late_enlarging
from servekit.packaging.export.paddle.recogniser_head import with_best_class
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.weights import paddle
from servekit.packaging.weights.sources import Source
from servekit.runtime.record import NetworkRecord


def convert_paddle(
    entry: NetworkEntry, source: Source, record: NetworkRecord, folder: Path
) -> None:
    """Write the graphs for the CPU and a GPU, and ROLE.json with the handler's settings."""
    settings = paddle.read_settings(*source.companions)
    if entry.name in get_args(paddle.Role) and entry.name != settings.role:
        raise entry.error("weights", f"these are a {settings.role}'s. Name a {entry.name}.")
    record.test_copy = settings.test_copy

    graph, copy = openvino_graphs.read_onnx(entry, source.path), onnx.load(source.path)
    for_handler = dict(settings.for_handler)
    # On a CPU a batch is no faster, and each of its sizes would be compiled for every width.
    record.fixed_batch, record.varying_shapes = 1, True
    graph.reshape([1, 3, for_handler.get("height", -1), -1])
    graph = openvino_graphs.take_pixels(graph, settings.mean, settings.std, settings.channels)
    onnx_graphs.take_pixels(copy, settings.mean, settings.std, settings.channels)
    if settings.role == "recogniser":
        classes = graph.outputs[0].partial_shape[-1]
        for_handler["characters"] = _class_texts(entry, classes, for_handler["characters"])
        graph = with_best_class(graph)
        onnx_graphs.give_best_class(copy)
    else:
        graph = with_late_enlarging(graph)
    (folder / f"{settings.role}.json").write_text(json.dumps(for_handler), encoding="ascii")
    openvino_graphs.save_graph(graph, folder / record.reference.file)
    onnx_graphs.save_for_gpu(copy, record, folder)


def _class_texts(entry: NetworkEntry, classes: Any, characters: list[str]) -> list[str]:
    """The text of each class. CTC's blank comes first, and most recognisers add a space last."""
    texts = ["", *characters, " "]
    if classes.is_dynamic:
        return texts
    if classes.get_length() not in (len(texts), len(texts) - 1):
        raise entry.error(
            "weights",
            f"{paddle.GRAPH_FILE} tells {classes.get_length() - 2:,} characters apart, and "
            f"{paddle.SETTINGS_FILE} lists {len(characters):,}. Take both from the same model.",
        )
    return texts[: classes.get_length()]
