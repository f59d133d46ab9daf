"""Taking a detector that is a whole graph already, such as a YOLO or DETR export."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from servekit.common.samples import photo
from servekit.packaging.export import reference
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.spec.schema import PreprocessSpec
from servekit.packaging.weights.graph_metadata import GraphMetadata, read_metadata
from servekit.packaging.weights.sources import Source
from servekit.runtime.engines import Engine, open_engine
from servekit.runtime.engines.checking import TOLERANCE, rows_are_independent
from servekit.runtime.record import NetworkRecord
from servekit.runtime.types import NDArray
from servekit.tasks.detector.export.facts import (
    FROM_0_TO_1,
    LONGEST_OVER_SHORTER,
    Facts,
    Fitting,
    Layout,
    by_shorter_side,
    require_labels,
)
from servekit.tasks.detector.export.layouts import QUERIES, find_layout, has_queries

_YOLO_SIZE, _YOLO_GREY = (640, 640), [114, 114, 114]
_PHOTOS = ("astronaut", "cat", "motorcycle", "coffee")


def export_graph(
    entry: NetworkEntry,
    source: Source,
    labels: list[str] | None,
    record: NetworkRecord,
    folder: Path,
) -> Facts:
    metadata = read_metadata(entry, source)
    _check_task(entry, metadata)
    labels = require_labels(entry, labels or metadata.labels)
    given = entry.spec.preprocess or PreprocessSpec()
    spec = metadata.preprocess.model_copy(update=given.model_dump(exclude_none=True))
    keys = FROM_0_TO_1 | spec.model_dump(exclude_none=True) | {"resize": "stretch"}
    has_free_size = source.kind == "script" or None in reference.input_shape(entry, source)[1:]
    if has_free_size:
        shorter = (spec.resize, spec.resize) if isinstance(spec.resize, int) else _YOLO_SIZE
        keys.setdefault("size", metadata.size or shorter)
    plain = PreprocessSpec().model_copy(update=keys | {"antialias": None})
    reference.copy_graph(entry.with_keys(preprocess=plain), source, record, folder)
    recipe = record.preprocess
    assert recipe
    size = recipe.width, recipe.height

    engine = open_engine(folder, record, record.reference, threads=1)
    photos = np.stack([np.asarray(photo(name).resize(size)) for name in _PHOTOS])
    alone = [engine.run(each[None]) for each in photos]
    outputs = [_joined(each) for each in zip(*alone, strict=True)]
    has_size = spec.size or isinstance(spec.resize, int) or not has_free_size
    if has_queries(outputs) and not (spec.mean and spec.std and has_size):
        size_key = "resize: 800, " if has_free_size else ""
        raise entry.error(
            "preprocess",
            "this graph has the outputs of the DETR family, and does not say how to prepare an "
            f"image. Add what training used: DETR's is `preprocess: {{{size_key}mean: [0.485, "
            "0.456, 0.406], std: [0.229, 0.224, 0.225]}`, and RT-DETR's is {size: 640, mean: 0, "
            "std: 1}.",
        )
    layout = find_layout(entry, outputs, len(labels), size, metadata)
    _choose_batch(entry, engine, photos, alone, layout, metadata, record)

    if layout.name in QUERIES or metadata.is_detr:
        fitting = Fitting("stretch", size, spec.antialias is not False)
        if isinstance(spec.resize, int) and has_free_size and not spec.size:
            shape = by_shorter_side(spec.resize, LONGEST_OVER_SHORTER)
            fitting = replace(fitting, mode="shorter side", shape=shape)
    else:
        fitting = Fitting("letterbox", size, bool(spec.antialias), padding=_YOLO_GREY)
        if spec.resize == "stretch":
            fitting = replace(fitting, mode="stretch")
        elif source.kind == "onnx" and has_free_size and not given.size:
            fitting = replace(fitting, multiple=metadata.stride)
        if not spec.mean:
            entry.say("assumed: RGB from 0 to 1, as YOLO takes it. Otherwise set `preprocess`.")
    record.any_size = not fitting.has_one_size
    return Facts(labels, layout, fitting, recipe)


def _check_task(entry: NetworkEntry, metadata: GraphMetadata) -> None:
    if metadata.task in ("segment", "pose", "keypoints"):
        parts = "masks" if metadata.task == "segment" else "keypoints"
        entry.say(f"warning: the replies have this model's boxes, and not its {parts}")
    elif metadata.task == "classify":
        raise entry.error("weights", "this is a classifier's export. Use `handler: classifier`.")
    elif metadata.task not in (None, "detect"):
        kind = "oriented boxes" if metadata.task == "obb" else f"the task {metadata.task!r}"
        raise entry.error(
            "weights",
            f"this export is for {kind}, and a detector's reply has upright boxes. Use `handler: "
            "tensor` for its raw outputs, or write a handler.",
        )


def _joined(outputs: Sequence[NDArray]) -> NDArray:
    """One output of several calls as a batch, or the largest if their counts of boxes differ."""
    if len({each.shape for each in outputs}) == 1 and outputs[0].ndim:
        return np.concatenate(outputs)
    return max(outputs, key=np.size)


def _choose_batch(
    entry: NetworkEntry,
    engine: Engine,
    photos: NDArray,
    alone: list[list[NDArray]],
    layout: Layout,
    metadata: GraphMetadata,
    record: NetworkRecord,
) -> None:
    """Let images share a call only where each is sure to get its own boxes."""
    if record.fixed_batch == 1:
        return
    # An exporter unrolls suppression for the batch that it traced, and leaves later rows empty.
    # No trial can rule that out: that batch may be larger, or the photos may show no object.
    may_suppress = layout.name == "final" and metadata.has_nms is not False
    if record.fixed_batch is None and may_suppress:
        reason = "it may suppress duplicates inside"
    elif _has_independent_rows(engine, photos, alone):
        return
    elif record.fixed_batch is None:
        reason = "its outputs differ in a batch"
    else:
        raise entry.error(
            "weights",
            "an image's output depends on its place in the batch, or on the other images. Export "
            "the model again after model.eval(), with a batch of 1.",
        )
    record.fixed_batch = 1
    entry.say(f"inferred: the graph takes one image at a time, as {reason}")


def _has_independent_rows(engine: Engine, photos: NDArray, alone: list[list[NDArray]]) -> bool:
    try:
        together = engine.run(photos)
    except (RuntimeError, AssertionError):
        return False
    # Sorted, since a network that ranks its boxes may break a tie either way.
    apart = [[np.sort(each, axis=1) for each in outputs] for outputs in alone]
    return rows_are_independent([np.sort(n, axis=1) for n in together], apart, TOLERANCE["fp32"])
