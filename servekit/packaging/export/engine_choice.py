"""Choosing a network's CPU engine, by checking and timing each engine against the reference."""

import math
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np

from servekit.packaging.export.exporter import Exporter
from servekit.packaging.export.gates import Trials
from servekit.packaging.export.layers import Layers
from servekit.packaging.export.openvino_graphs import from_torch, save_graph
from servekit.packaging.export.proof import Proof
from servekit.packaging.export.recorder import Call
from servekit.packaging.export.variants import (
    OPENVINO_BF16,
    OPENVINO_FP32,
    OPENVINO_INT8,
    TORCH_FP32,
    time_in_turns,
)
from servekit.runtime.engines import Engine, open_engine
from servekit.runtime.engines.checking import TOLERANCE, Probe, distance, probe_file
from servekit.runtime.messages import first_line
from servekit.runtime.record import NetworkRecord, Variant

# Only a clear loss overrules the YAML, so that timing noise doesn't change what is built.
_CLEARLY_SLOWER, _SLACK_MS = 1.1, 1


def choose_engine(trials: Trials, exporter: Exporter, probe: Call, proof: Proof | None) -> None:
    """Set the record's `tuned`, and leave in its folder only the graphs that the archive needs."""
    entry, record, folder, recorder = trials.entry, trials.record, trials.folder, trials.recorder
    inputs, _ = probe
    engines: dict[Variant, Engine] = {record.reference: recorder.engines[entry.name].engine}

    def note(text: str) -> None:
        record.notes.append(text)
        entry.say(text)

    def add_if_correct(variant: Variant, calls: list[Call]) -> None:
        engine = open_engine(folder, record, variant, threads=1)
        # The median, because even good int8 clips the top score of a few images.
        error = statistics.median([distance(engine.run(*x)[0], y) for x, y in calls] or [0])
        if record.signature:  # a tensor model, whose outputs all reach the client unchanged
            specs = zip(record.signature.inputs, inputs, strict=True)
            batch = [np.concatenate([x, x[::-1] / 2]) if s.batched else x for s, x in specs]
            pairs = zip(engine.run(*batch), engines[record.reference].run(*batch), strict=True)
            error = max(distance(a, b) if a.dtype == b.dtype else math.inf for a, b in pairs)
        elif variant.precision == "fp32":  # a detector's boxes are in a further output
            pairs = zip(engine.run(*inputs), engines[record.reference].run(*inputs), strict=True)
            error = max(distance(*each) for each in pairs)
        if not error <= TOLERANCE[variant.precision]:
            note(f"{variant} answers wrongly on this CPU (error {error:.2f}), so falling back")
        elif proof and variant.precision == "fp32" and not proof.holds_on(engine):
            note(f"{variant} does not give the library's results, so falling back")
        else:
            engines[variant] = engine

    may_convert = record.reference == TORCH_FP32 and entry.spec.engine != "torch"
    if may_convert and _suits_openvino(record, folder):
        try:
            graph = from_torch(folder / record.reference.file, record)
            save_graph(graph, folder / OPENVINO_FP32.file)
            add_if_correct(OPENVINO_FP32, [probe])
        except Exception as error:  # an operator that OpenVINO lacks can surface as anything
            note(f"OpenVINO can't run this network ({first_line(error)}), so falling back")
    if entry.spec.precision != "fp32" and OPENVINO_FP32 in engines:
        for variant, calls in exporter.lower_precisions(trials, probe, note).items():
            add_if_correct(variant, calls)

    times = time_in_turns(engines, inputs)
    record.tuned = pick(times, note)
    if record.tuned == OPENVINO_BF16:  # which not every CPU has
        others = {variant: ms for variant, ms in times.items() if variant != OPENVINO_BF16}
        record.fallbacks = list({pick(others, lambda _: None)} - {record.reference})
    record.measured["ms_on_one_core"] = {str(each): round(ms, 1) for each, ms in times.items()}
    which = f"{entry.name} " if len(entry.model.spec.networks) > 1 else ""
    timings = ", ".join(f"{each} {ms:.1f} ms" for each, ms in times.items())
    entry.say(f"{which}on one core: {timings}")

    if record.preprocess and record.tuned.engine == "openvino":
        Layers.of(folder / OPENVINO_FP32.file).write(folder)
    kept = {file for variant in record.variants for file in variant.files}
    for file in {*OPENVINO_FP32.files, *OPENVINO_INT8.files} - kept:
        (folder / file).unlink(missing_ok=True)
    for variant in record.variants:
        if variant.engine != "torch" or variant == record.tuned:  # torch is never checked
            output = engines[variant].run(*inputs)[0]
            Probe(list(inputs), output).write(folder, probe_file(record, variant))


def _suits_openvino(record: NetworkRecord, folder: Path) -> bool:
    """Whether OpenVINO is safe for this network. It narrows 64-bit numbers, and gives no error for
    an index out of range, or for an axis that breaks a rule such as 2*n."""
    if record.signature is None:  # a script of any size has control flow, as detectors do
        return not (record.scripted and record.any_size)
    specs = record.signature.inputs + record.signature.outputs
    is_plain = all(a.isidentifier() for spec in record.signature.inputs for a in spec.axes.values())
    if record.scripted or not is_plain or any(spec.datatype != "FP32" for spec in specs):
        return False
    from servekit.packaging.export.tensors.index_checks import casts_to_integers  # imports onnx

    return not casts_to_integers(folder / record.reference.file)


def pick(times: dict[Variant, float], note: Callable[[str], None]) -> Variant:
    """The last variant, which the YAML asks for, unless an earlier one is clearly faster."""
    chosen, *others = times
    for variant in others:
        if times[variant] > _CLEARLY_SLOWER * times[chosen] + _SLACK_MS:
            note(f"{variant} is slower than {chosen} on this CPU, so falling back")
        else:
            chosen = variant
    return chosen
