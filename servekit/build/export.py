"""A network's weights to its reference graph: an exported torch program, or ONNX read as fp32."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
import onnx
import openvino
import torch

from servekit.build import onnx_graphs, paddle
from servekit.build.labels import imagenet_labels, read_labels
from servekit.build.model_file import NetworkEntry
from servekit.build.modules import load_module
from servekit.build.openvino_graphs import save_graph, with_normalisation
from servekit.build.schema import PreprocessSpec
from servekit.build.sources import Source
from servekit.runtime.engines import open_engine
from servekit.runtime.engines.checking import TOLERANCE, distance
from servekit.runtime.record import LABELS_FILE, ONNX_FILE, NetworkRecord, Preprocess, Variant

TORCH_FP32 = Variant(engine="torch", precision="fp32")
OPENVINO_FP32 = Variant(engine="openvino", precision="fp32")

Shape = Sequence[int | None]  # None where any length will do


def export_reference(entry: NetworkEntry, source: Source, folder: Path) -> NetworkRecord:
    folder.mkdir(parents=True)
    reference = OPENVINO_FP32 if source.kind in ("onnx", "paddle") else TORCH_FP32
    record = NetworkRecord(
        weights="random" if source.kind == "random" else entry.spec.weights,
        revision=source.revision,
        sha256=source.sha256,
        reference=reference,
        tuned=reference,
    )
    labels = _own_labels(entry)
    if source.kind == "onnx":
        _convert_onnx(entry, source.path, record, folder)
    elif source.kind == "paddle":
        _convert_paddle(entry, source, record, folder)
    elif source.kind == "pt2":
        _copy_program(entry, source.path, record, folder)
    else:
        loaded = load_module(entry, source, labels)
        labels = labels or loaded.labels
        record.preprocess = _resolve_preprocess(entry, loaded.preprocess)
        _export_module(entry, loaded.module, record.preprocess, folder)
    if record.preprocess:
        _check_graph(entry, record, folder, labels)
    if labels:
        (folder / LABELS_FILE).write_text("".join(f"{each}\n" for each in labels), "utf-8")
    return record


def _own_labels(entry: NetworkEntry) -> list[str] | None:
    if entry.spec.labels is None:
        return None
    if entry.spec.labels.lower() == "imagenet":
        return imagenet_labels()
    labels = read_labels(entry.existing_path("labels"))
    if not labels:
        raise entry.error("labels", f"{entry.spec.labels} is empty. Write one label a line.")
    return labels


def _resolve_preprocess(entry: NetworkEntry, own: PreprocessSpec) -> Preprocess:
    given = entry.spec.preprocess or PreprocessSpec()
    size, mean, std = given.size or own.size, given.mean or own.mean, given.std or own.std
    if size is None or mean is None or std is None:
        needed = "size, mean and std" if size is None else "mean and std"
        raise entry.error("preprocess", f"these weights don't say their {needed}. Add them.")
    resize = given.resize or own.resize or min(size)
    if given.resize is None and own.size and isinstance(own.resize, int):
        resize = own.resize * min(size) // min(own.size)  # another size keeps the crop's share
    if isinstance(resize, int) and resize < min(size):
        raise entry.error("preprocess", f"resize must be at least the size, {min(size)}.")
    return Preprocess(
        height=size[0],
        width=size[1],
        resize=resize,
        interpolation=given.interpolation or own.interpolation or "bilinear",
        mean=mean,
        std=std,
    )


def _export_module(
    entry: NetworkEntry, module: torch.nn.Module, recipe: Preprocess, folder: Path
) -> None:
    example = torch.zeros(2, 3, recipe.height, recipe.width)  # export would fix a batch of 1
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    try:
        program = torch.export.export(module.eval().float(), (example,), dynamic_shapes=any_batch)
    except Exception as error:
        raise entry.error(
            "weights",
            f"torch can't export this network at {recipe.height} x {recipe.width} "
            f"({first_line(error)}). Check preprocess.size, or export it yourself as .pt2 or ONNX.",
        ) from None
    torch.export.save(program, folder / TORCH_FP32.file)


def _copy_program(entry: NetworkEntry, path: Path, record: NetworkRecord, folder: Path) -> None:
    copy = Path(shutil.copyfile(path, folder / TORCH_FP32.file))
    try:
        program = torch.export.load(copy)
    except Exception as error:
        raise entry.error(
            "weights", f"{path} can't be loaded ({first_line(error)}). Use torch.export.save."
        ) from None
    first = program.graph_signature.user_inputs[0]
    shape = next(node for node in program.graph.nodes if node.name == first).meta["val"].shape
    _describe_input(entry, [n if isinstance(n, int) else None for n in shape], record)


def read_onnx(entry: NetworkEntry, path: Path) -> Any:
    try:
        return openvino.Core().read_model(path)
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[-1]
        raise entry.error("weights", f"OpenVINO can't read {path}: {reason}") from None


def _convert_paddle(
    entry: NetworkEntry, source: Source, record: NetworkRecord, folder: Path
) -> None:
    if entry.spec.preprocess:
        raise entry.error("preprocess", f"{paddle.SETTINGS_FILE} decides it. Remove this key.")
    if entry.spec.precision == "int8":
        raise entry.error("precision", "int8 ruins these networks' reading. Remove this key.")
    settings = paddle.read_settings(*source.companions)
    if entry.name in get_args(paddle.Role) and entry.name != settings.role:
        raise entry.error("weights", f"these are a {settings.role}'s. Name a {entry.name}.")
    record.test_copy = settings.test_copy
    try:
        graph = paddle.adapt(read_onnx(entry, source.path), settings, folder)
    except ValueError as error:
        raise entry.error("weights", f"{error}.") from None
    save_graph(graph, folder / OPENVINO_FP32.file)
    copy = onnx.load(source.path)
    onnx_graphs.take_pixels(copy, settings.mean, settings.std, bgr=settings.bgr)
    if settings.role == "recogniser":
        onnx_graphs.give_best_class(copy)
    save_for_gpu(copy, record, folder)


def _convert_onnx(entry: NetworkEntry, path: Path, record: NetworkRecord, folder: Path) -> None:
    graph = read_onnx(entry, path)
    shape = graph.inputs[0].partial_shape
    _describe_input(entry, [n.get_length() if n.is_static else None for n in shape], record)
    save_graph(with_normalisation(graph, record), folder / OPENVINO_FP32.file)
    copy = onnx.load(path)
    if recipe := record.preprocess:
        onnx_graphs.take_pixels(copy, recipe.mean, recipe.std, record.channels_last)
    save_for_gpu(copy, record, folder)


def save_for_gpu(model: onnx.ModelProto, record: NetworkRecord, folder: Path) -> None:
    # One protobuf holds 2 GB at most.
    onnx.save(model, folder / ONNX_FILE, save_as_external_data=True, location=f"{ONNX_FILE}.data")
    record.has_onnx = True


def _describe_input(entry: NetworkEntry, shape: Shape, record: NetworkRecord) -> None:
    """A bare graph tells its input's shape, and nothing else about preprocessing."""
    record.fixed_batch = shape[0]
    if entry.spec.preprocess is None:
        return
    if len(shape) != 4 or 3 not in (shape[1], shape[3]):
        raise entry.error("preprocess", f"is for RGB images, and this graph takes {list(shape)}.")
    record.channels_last = shape[1] != 3
    size = list(shape[1:3] if record.channels_last else shape[2:])
    own = PreprocessSpec.model_validate({"size": size} if all(size) else {})
    if own.size and entry.spec.preprocess.size not in (None, own.size):
        raise entry.error("preprocess", f"the graph takes only size {size}. Remove `size`.")
    record.preprocess = _resolve_preprocess(entry, own)


def _check_graph(
    entry: NetworkEntry, record: NetworkRecord, folder: Path, labels: list[str] | None
) -> None:
    assert record.preprocess
    engine = open_engine(folder, record, record.reference, threads=1)
    shape = (2, record.preprocess.height, record.preprocess.width, 3)
    batch = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    batch[1] //= 4
    together, alone = engine.run(batch)[0], engine.run(batch[:1])[0]
    if distance(alone, together[:1]) > TOLERANCE["fp32"]:
        raise entry.error(
            "weights",
            "an image's answer is not a number, or changes with its batch-mates. Export the model "
            "again after model.eval().",
        )
    if labels and together[0].size != len(labels) and together.ndim == 2:
        raise entry.error(
            "labels",
            f"there are {len(labels)} labels, and the network gives {together[0].size} scores. "
            "List one label for each, in order.",
        )


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
