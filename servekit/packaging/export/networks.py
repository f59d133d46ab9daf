"""Exporting all of a model's networks into the staged archive. This is the slow part of a build."""

from pathlib import Path

from servekit.packaging.export.engine_choice import choose_engine
from servekit.packaging.export.exporter import exporter_of
from servekit.packaging.export.gates import Trials
from servekit.packaging.export.proof import Exported, Proof
from servekit.packaging.export.recorder import Recorder
from servekit.packaging.export.reference import (
    export_reference,
    refuse_unused_keys,
)
from servekit.packaging.export.scoring.handler_scores import check_handler_scores
from servekit.packaging.inputs import Inputs
from servekit.runtime.errors import RequestError
from servekit.runtime.record import EXAMPLE_FILE, NETWORKS_DIR, Record
from servekit.tasks.registry import task_named


def build_networks(inputs: Inputs, stage: Path, record: Record, takes_tensors: bool) -> None:
    """Write each network's folder in `stage`, and fill in `record.networks`."""
    engines, libraries = {}, {}
    exporter = exporter_of(task := task_named(record.task))
    for entry, source in inputs.networks:
        entry.say(f"exporting {entry.spec.weights}")
        (folder := stage / NETWORKS_DIR / entry.name).mkdir(parents=True)
        if takes_tensors and entry.name == "model":
            # Imported here, since onnx is slow to import.
            from servekit.packaging.export.tensors.network import export_tensor_network

            exported = Exported(*export_tensor_network(entry, source, folder, stage / EXAMPLE_FILE))
        else:
            refuse_unused_keys(entry, source)
            export = exporter.export if entry.name == "model" else export_reference
            exported = export(entry, source, folder)
        record.networks[entry.name], engines[entry.name], libraries[entry.name] = exported

    for entry, _ in inputs.networks:
        check_handler_scores(entry, stage, record, engines)
    recorder = Recorder(stage, record, engines)
    for entry, _ in inputs.networks:
        probe = recorder.first_call(entry.name, (stage / EXAMPLE_FILE).read_bytes())
        if isinstance(probe, RequestError):
            raise probe
        if probe is None:
            raise entry.model.error(
                ("networks", entry.name),
                "the handler never ran this network on the example, so it can't be checked. "
                "Remove it, or name an `example` that reaches it.",
            )
        folder = stage / NETWORKS_DIR / entry.name
        proof = None
        if library := libraries[entry.name]:
            (proof := Proof(entry, library, recorder)).require(inputs.has_built_in_handler)
        trials = Trials(entry, record.networks[entry.name], folder, recorder, task)
        choose_engine(trials, exporter, probe, proof)
