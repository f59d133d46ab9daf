"""Making the int8 or bf16 variant of a network that takes one image, if it passes its gate."""

import tempfile
from collections.abc import Sized
from pathlib import Path

import numpy as np

from servekit.common.samples import calibration_crops
from servekit.packaging.export.gates import Trials
from servekit.packaging.export.int8_recipes import int8_graphs, to_int8
from servekit.packaging.export.openvino_graphs import save_graph
from servekit.packaging.export.recorder import Call
from servekit.packaging.export.variants import OPENVINO_BF16, OPENVINO_FP32, OPENVINO_INT8
from servekit.runtime.engines import Engine, open_engine
from servekit.runtime.types import NDArray
from servekit.tasks.base import Finding

MAX_CALIBRATION_IMAGES = 300


def write_int8(trials: Trials) -> list[Call]:
    """Write the int8 graph, and return the calls that calibrated it.

    Raises if every recipe loses too much accuracy on the user's images.
    """
    entry, folder = trials.entry, trials.folder
    fp32, path = folder / OPENVINO_FP32.file, folder / OPENVINO_INT8.file
    if entry.spec.calibration is None:
        if trials.task.has_gate and trials.record.weights != "random":
            raise entry.error("precision", "add `calibration: FOLDER`, or use fp32.")
        calls = [call for crop in calibration_crops() if (call := trials.call(crop))]
        save_graph(to_int8(fp32, _batches(trials, calls, "crops of the sample photos")), path)
        return calls
    examples = trials.examples(images := entry.existing_path("calibration"))
    count = _calibration_count(examples)
    calls = [call for _, call in trials.calls(examples[:count])]
    batches = _batches(trials, calls, f"images from {entry.spec.calibration}")
    gate = trials.gate(images, examples[count:])
    for graph, recipe in int8_graphs(fp32, batches, keeps_tail=trials.task.has_gate):
        save_graph(graph, path)
        finding = gate(open_engine(folder, trials.record, OPENVINO_INT8, threads=1))
        finding = finding._replace(text=f"{recipe}: {finding.text}") if recipe else finding
        if trials.passes(finding):
            return calls
    raise trials.refusal(finding)


def check_bf16(trials: Trials) -> None:
    """Raises if bf16 loses too much accuracy on the user's images, or else on the samples."""
    if trials.record.weights == "random":
        return
    finding = own_gate(trials, open_engine(trials.folder, trials.record, OPENVINO_BF16, threads=1))
    if not trials.passes(finding):
        raise trials.refusal(finding)


def own_gate(trials: Trials, engine: Engine) -> Finding:
    """Judge an engine on the images that did not calibrate int8, or else on the samples."""
    entry = trials.entry
    with tempfile.TemporaryDirectory() as temp:
        images = entry.existing_path("calibration") if entry.spec.calibration else Path(temp)
        for number, crop in enumerate(() if entry.spec.calibration else calibration_crops(16)):
            (images / f"crop-{number}.jpg").write_bytes(crop)
        examples = trials.examples(images)
        used = _calibration_count(examples) if entry.spec.precision == "int8" else 0
        return trials.gate(images, examples[used:])(engine)


def _calibration_count(examples: Sized) -> int:
    return min(len(examples) // 4, MAX_CALIBRATION_IMAGES)


def _batches(trials: Trials, calls: list[Call], origin: str) -> list[NDArray]:
    if not calls:
        raise trials.entry.error("calibration", "none of the images reached this network.")
    trials.entry.say(f"calibrating int8 on {len(calls)} {origin}")
    trials.record.measured["calibration"] = f"{len(calls)} {origin}"
    size = trials.record.fixed_batch
    return [batch[np.arange(size or len(batch)) % len(batch)] for (batch,), _ in calls]
