"""Exporting the detectors of transformers and torchvision, whose own answers can be compared."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torchvision.transforms.functional import to_tensor

from servekit.packaging.export.proof import Library
from servekit.packaging.export.torch_modules import export_module
from servekit.packaging.export.variants import TORCH_FP32
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.spec.schema import PreprocessSpec
from servekit.packaging.weights.transformers_modules import (
    has_antialiasing,
    load_pretrained,
    measure_colours,
    resample_of,
)
from servekit.runtime.engines.torch_programs import SCRIPT_SUFFIX
from servekit.runtime.record import NetworkRecord
from servekit.tasks.detector.export import weights
from servekit.tasks.detector.export.facts import (
    FROM_0_TO_1,
    LONGEST_OVER_SHORTER,
    Facts,
    Fitting,
    Layout,
    by_shorter_side,
    require_labels,
)
from servekit.tasks.detector.scoring import Box, detections_in, share_of_best_boxes

_EVERY_BOX = {"min_score": 0, "max_detections": 1000, "labels": None, "reply_format": "detections"}


def export_transformers(
    entry: NetworkEntry, saved: Path, labels: list[str] | None, record: NetworkRecord, folder: Path
) -> Facts:
    model, processor, _ = load_pretrained(entry, saved, "AutoModelForObjectDetection")
    labels = labels or [model.config.id2label[n] for n in range(model.config.num_labels)]
    given = entry.spec.preprocess or PreprocessSpec()
    pad = getattr(processor, "pad_size", None) if getattr(processor, "do_pad", False) else None
    padded_size = (pad["height"], pad["width"]) if pad else None
    module = weights.Queries(model, None if given.size or given.resize else padded_size)

    def prepare(image: Image) -> Any:
        return processor(image, return_tensors="pt", do_pad=False)["pixel_values"][0]

    own = measure_colours(prepare) | {"interpolation": resample_of(processor)}
    spec = PreprocessSpec.model_validate(own).model_copy(update=given.model_dump(exclude_none=True))
    antialias = has_antialiasing(prepare) if given.antialias is None else given.antialias
    fitting = _fitting(entry, processor, given, antialias)
    record.preprocess = recipe = fitting.recipe(entry, spec)
    record.any_size = not fitting.has_one_size
    if module.padded_size and record.any_size:  # torch would fix the sides of an unpadded example
        sides = {"height": min(fitting.shape) // 2, "width": min(fitting.shape) // 2 + 1}
        record.preprocess = recipe = recipe.model_copy(update=sides)
    export_module(entry, module, record, folder)

    with torch.inference_mode():
        logits, _ = module(torch.zeros(1, recipe.depth, recipe.height, recipe.width))
    has_no_object = logits.shape[-1] == model.config.num_labels + 1
    if len(labels) != model.config.num_labels:
        raise entry.error(
            "labels", f"there are {len(labels)}, and the weights have {model.config.num_labels}."
        )

    def detect(image: Image) -> Any:
        size = np.array([image.height, image.width], float)
        if module.padded_size:  # training gave the boxes as shares of the padded input
            size *= np.array(module.padded_size) / prepare(image).shape[1:]
        inputs = processor(image, return_tensors="pt")
        if "yolos" in model.config.model_type:
            inputs.pop("pixel_mask", None)
        return processor.post_process_object_detection(model(**inputs), 0, [size.tolist()])[0]

    library = None if entry.spec.preprocess else _library("transformers", detect, labels)
    layout = Layout("softmax queries" if has_no_object else "sigmoid queries", "shares")
    return Facts(labels, layout, fitting, recipe, library)


def _fitting(
    entry: NetworkEntry, processor: Any, given: PreprocessSpec, antialias: bool
) -> Fitting:
    sizes = processor.size
    shortest, longest = sizes.get("shortest_edge"), sizes.get("longest_edge")
    if given.size:
        stretches = given.resize == "stretch" or (not given.resize and sizes.get("height"))
        return Fitting("stretch" if stretches else "letterbox", given.size[::-1], antialias)
    if isinstance(given.resize, int) or (shortest and not given.resize):
        shorter = given.resize if isinstance(given.resize, int) else shortest
        shape = by_shorter_side(shorter, longest / shortest if longest else LONGEST_OVER_SHORTER)
        multiple = 16 if type(processor).__name__.startswith("Yolos") else None
        return Fitting("shorter side", shape, antialias, multiple)
    if sizes.get("height"):
        return Fitting("stretch", (sizes["width"], sizes["height"]), antialias)
    if sizes.get("max_height"):
        fitting = Fitting("inside", (sizes["max_width"], sizes["max_height"]), antialias)
        return replace(fitting, mode="stretch") if given.resize == "stretch" else fitting
    raise entry.error("preprocess", "these weights have no input size. Add `size`.")


def export_torchvision(
    entry: NetworkEntry, module: Any, labels: list[str] | None, record: NetworkRecord, folder: Path
) -> Facts:
    """torchvision's detectors resize and normalise for themselves, and torch can't export their
    varying counts of boxes. So they run as TorchScript, on each image at its own size."""
    entry.refuse(["preprocess"], "torchvision's detectors prepare their own input")
    if entry.spec.precision != "fp32":
        raise entry.error("precision", "torchvision's detectors run on torch, in fp32 alone.")
    labels, is_script = require_labels(entry, labels), isinstance(module, torch.jit.ScriptModule)
    served = module.eval() if is_script else weights.sized_as_eager(copy.deepcopy(module.eval()))
    with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
        script: Any = torch.jit.script(weights.FinalBoxes(served))
        script.save((folder / TORCH_FP32.file).with_suffix(SCRIPT_SUFFIX))
    transform = module.transform
    shape, stretches = (transform.min_size[-1], transform.max_size), bool(transform.fixed_size)
    fitting = Fitting("own", shape, antialias=False, network_stretches=stretches)
    record.scripted = record.any_size = True
    record.preprocess = fitting.recipe(entry, PreprocessSpec().model_copy(update=FROM_0_TO_1))

    def detect(image: Image) -> Any:
        results = module([to_tensor(image)])
        return (results[1] if is_script else results)[0]  # a script gives its losses first

    library = _library("torchvision", detect, labels)
    return Facts(labels, Layout("final"), fitting, record.preprocess, library)


def _library(name: str, detect: Callable[[Image], Any], labels: list[str]) -> Library:
    """`detect` gives an image's `boxes`, `scores` and `labels` as tensors."""

    def answer(image: Image) -> Any:
        with torch.inference_mode(), warnings.catch_warnings(action="ignore"):
            found = detect(image)
        boxes = found["boxes"].numpy().clip(0, np.tile(image.size, 2)).tolist()
        rows = zip(found["labels"].tolist(), found["scores"].tolist(), boxes, strict=True)
        detections = [Box(labels[index], score, box)._asdict() for index, score, box in rows]
        return {"width": image.width, "height": image.height, "detections": detections}

    def agreement(a: Any, b: Any) -> float | None:
        return share_of_best_boxes(detections_in(a), detections_in(b), (b["width"], b["height"]))

    return Library(name, answer, agreement, "the share of matching boxes", 0.8, _EVERY_BOX)
