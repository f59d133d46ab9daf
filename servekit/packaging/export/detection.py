"""Exporting a detector, with the facts that its handler needs about its input and outputs."""

import ast
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from servekit.common.samples import photo
from servekit.packaging.export import reference
from servekit.packaging.export.preprocessing.recipes import resolve_recipe
from servekit.packaging.export.variants import TORCH_FP32
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.spec.schema import PreprocessSpec
from servekit.packaging.weights import detectors
from servekit.packaging.weights.loaded import DefaultPreprocessing
from servekit.packaging.weights.sources import Source
from servekit.runtime.engines import Engine, open_engine
from servekit.runtime.engines.torch_programs import SCRIPT_SUFFIX, load_script
from servekit.runtime.record import DETECTION_FILE, NetworkRecord, Preprocess
from servekit.runtime.types import Json, NDArray

# A photo is then stretched by 7% at most. The last is for panoramas.
_ASPECTS = (1, 8 / 7, 4 / 3, 3 / 2, 16 / 9, 2, 2.6)
_STRIDE = 16
_YOLO_SIZE, _YOLO_GREY = 640, [114, 114, 114]
_FROM_0_TO_1 = {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}


def export_detector(
    entry: NetworkEntry, source: Source, folder: Path
) -> tuple[NetworkRecord, Engine]:
    entry.refuse(["activation", "head", "ignore"], "a detector does not use it")
    if entry.spec.preprocess and entry.spec.preprocess.crop:
        raise entry.error("preprocess", "a detector sees the whole image. Remove `crop`.")
    record, labels = reference.new_record(entry, source), reference.yaml_labels(entry)
    script = load_script(source.path) if source.kind == "script" else None
    if source.kind == "transformers":
        loaded = detectors.load_transformers_detector(entry, source.path.parent)
        labels, fitting = labels or loaded.labels, _export_queries(entry, loaded, record, folder)
    elif source.kind in ("torchvision", "state_dict", "random"):
        module, labels = detectors.load_torchvision_detector(entry, source, labels)
        fitting = _save_script(entry, module, record, folder)
    elif script is not None and "List" in str(script.forward.schema.arguments[1].type):
        fitting = _save_script(entry, script, record, folder)
    elif source.kind in ("onnx", "pt2", "script"):
        labels = labels or _onnx_labels(source)
        fitting = _copy_yolo(entry, source, record, folder)
    else:
        raise entry.error("weights", "these are not an object detector's weights.")
    if not labels:
        raise entry.error("labels", "these weights have no labels. Name a file with one a line.")
    assert record.preprocess
    engine = open_engine(folder, record, record.reference, threads=1)
    size = record.preprocess.width, record.preprocess.height
    outputs = engine.run(np.asarray(photo("astronaut").resize(size))[None])
    layout = "final" if fitting["mode"] == "own" else _layout(entry, outputs, len(labels), size)
    shapes = ", ".join(f"{width} x {height}" for width, height in fitting["shapes"])
    entry.say(f"outputs: {layout}; input: {fitting['mode']}, {shapes}")
    facts = {"format": 1, "layout": layout, "fitting": fitting}
    (folder / DETECTION_FILE.format(entry.name)).write_text(json.dumps(facts), "utf-8")
    reference.write_labels(folder, labels)
    return record, engine


def _fitting(mode: str, shapes: list[Any], recipe: Preprocess, padding: list[int] | None) -> Json:
    """The fields of the handler's Fitter. The default padding normalises to zero."""
    padding = padding or [min(255, max(0, round(255 * each))) for each in recipe.mean]
    return {
        "mode": mode,
        "shapes": shapes,
        "interpolation": recipe.interpolation,
        "padding": padding,
    }


def _export_queries(
    entry: NetworkEntry, loaded: detectors.LoadedDetector, record: NetworkRecord, folder: Path
) -> Json:
    given = (entry.spec.preprocess or PreprocessSpec()).model_dump(exclude_none=True)
    spec = loaded.preprocess.model_copy(update=given)
    if spec.size or not isinstance(spec.resize, int):
        mode = "stretch" if spec.resize == "stretch" else "letterbox"
        shapes = [spec.size[::-1]] if spec.size else []
    else:
        mode, shapes = "nearest", _shapes(spec.resize, loaded.longest_share)
    one_size = spec.model_copy(update={"size": shapes[0][::-1] if shapes else None})
    plain = entry.with_keys(preprocess=one_size.model_copy(update={"resize": "stretch"}))
    record.preprocess = resolve_recipe(plain, DefaultPreprocessing(PreprocessSpec()))
    record.any_size = len(shapes) > 1
    reference.export_module(entry, loaded.module, record, folder)
    return _fitting(mode, shapes, record.preprocess, None)


def _shapes(shortest: int, longest_share: float) -> list[tuple[int, int]]:
    """The sizes to which the weights' own rule takes photos of each aspect ratio."""
    wide = []
    for aspect in _ASPECTS:
        height = shortest * min(1, longest_share / aspect)
        across, down = (_STRIDE * max(1, round(n / _STRIDE)) for n in (height * aspect, height))
        wide.append((across, down))
    return list(dict.fromkeys([*wide[1:], wide[0], *(each[::-1] for each in wide)]))


def _save_script(entry: NetworkEntry, module: Any, record: NetworkRecord, folder: Path) -> Json:
    """torchvision's detectors resize and normalise for themselves, and torch can't export their
    varying counts of boxes. So they run as TorchScript, on each image at its own size."""
    entry.refuse(["preprocess"], "torchvision's detectors prepare their own input")
    if entry.spec.precision != "fp32":
        raise entry.error("precision", "torchvision's detectors run on torch, in fp32 alone.")
    with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
        path = (folder / TORCH_FP32.file).with_suffix(SCRIPT_SUFFIX)
        script: Any = torch.jit.script(detectors.FinalBoxes(module.eval()))
        script.save(path)
    shortest, longest = module.transform.min_size[-1], module.transform.max_size
    record.scripted = record.any_size = True
    record.preprocess = Preprocess.model_validate(
        {"height": shortest, "width": shortest, "resize": "stretch", "interpolation": "bilinear"}
        | _FROM_0_TO_1
    )
    return _fitting("own", [(shortest, longest)], record.preprocess, None)


def _copy_yolo(entry: NetworkEntry, source: Source, record: NetworkRecord, folder: Path) -> Json:
    given = (entry.spec.preprocess or PreprocessSpec()).model_dump(exclude_none=True)
    keys = _FROM_0_TO_1 | given | {"resize": "stretch"}
    if source.kind == "script" or (source.kind == "onnx" and not _has_fixed_size(source.path)):
        keys.setdefault("size", _metadata(source).get("imgsz") or (_YOLO_SIZE, _YOLO_SIZE))
    plain = entry.with_keys(preprocess=PreprocessSpec().model_copy(update=keys))
    reference.copy_graph(plain, source, record, folder)
    recipe = record.preprocess
    assert recipe
    mode = "stretch" if given.get("resize") == "stretch" else "letterbox"
    if "mean" not in given:
        entry.say("assumed: RGB from 0 to 1, as YOLO takes it. Otherwise set `preprocess`.")
    return _fitting(mode, [(recipe.width, recipe.height)], recipe, _YOLO_GREY)


def _has_fixed_size(path: Path) -> bool:
    import onnx

    sides = onnx.load(path, load_external_data=False).graph.input[0].type.tensor_type.shape.dim
    return all(side.dim_value > 0 for side in sides[1:])


def _metadata(source: Source) -> Json:
    """The class names and input size that YOLO's exporters write, as Python literals."""
    import onnx

    if source.kind != "onnx":
        return {}
    pairs = onnx.load(source.path, load_external_data=False).metadata_props
    return {p.key: ast.literal_eval(p.value) for p in pairs if p.key in ("names", "imgsz")}


def _onnx_labels(source: Source) -> list[str]:
    names = _metadata(source).get("names", [])
    return [" ".join(str(names[index]).split()) for index in range(len(names))]


def _layout(entry: NetworkEntry, outputs: list[NDArray], labels: int, size: tuple[int, int]) -> str:
    """Tell the layout from the outputs' shapes, and refuse values that would be misread."""
    first, shapes = outputs[0][0], [list(each.shape) for each in outputs]
    layout = None
    if first.ndim == 2 and len(outputs) > 1 and outputs[1][0].shape == (len(first), 4):
        layout = {labels + 1: "softmax queries", labels: "sigmoid queries"}.get(first.shape[1])
        if layout and outputs[1].min() >= 0 and outputs[1].max() <= 1:
            return layout
    elif first.ndim == 2 and len(outputs[0]) == 1:
        if first.shape[1] == 6 and np.isin(first[:, 5], range(labels)).all():
            layout, found = "final", first[first[:, 4] > 0]
            if not len(found) or (found[:, 4].max() <= 1 and found[:, :4].max() > 2):
                return layout
        elif labels + 4 in first.shape or first.shape[1] == labels + 5:
            layout = "yolo with objectness" if first.shape[1] == labels + 5 else "yolo rows"
            layout = "yolo columns" if len(first) == labels + 4 < first.shape[1] else layout
            rows = first.T if layout == "yolo columns" else first
            are_pixels = (rows[:, :2].max(axis=0) > np.array(size) / 2).all()
            if are_pixels and rows[:, 4:].min() >= 0 and rows[:, 4:].max() <= 1:
                return layout
    if layout:
        raise entry.error(
            "weights",
            f"the outputs {shapes} have the shape of {layout}, but their boxes or scores are on "
            "another scale. Export the model with its box decoding and its sigmoid inside.",
        )
    raise entry.error(
        "labels",
        f"there are {labels} labels, and no known layout then has the outputs {shapes}. Check the "
        "labels, and see the layouts in docs/detectors.md.",
    )
