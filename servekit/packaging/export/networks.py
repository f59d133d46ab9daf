"""Exporting all of a model's networks into the staged archive. This is the slow part of a build."""

from collections.abc import Callable
from pathlib import Path

from servekit.packaging.export.engine_choice import choose_engine
from servekit.packaging.export.ocr.precisions import OcrPrecisions
from servekit.packaging.export.recorder import Recorder
from servekit.packaging.export.reference import (
    export_embedder,
    export_reference,
    refuse_unused_keys,
)
from servekit.packaging.export.scoring.handler_scores import check_handler_scores
from servekit.packaging.inputs import Inputs
from servekit.runtime.engines import Engine
from servekit.runtime.errors import RequestError
from servekit.runtime.record import EXAMPLE_FILE, NETWORKS_DIR, NetworkRecord, Record
from servekit.tasks.registry import task_named


def build_networks(inputs: Inputs, stage: Path, record: Record, takes_tensors: bool) -> None:
    """Write each network's folder in `stage`, and fill in `record.networks`."""
    engines = {}
    for entry, source in inputs.networks:
        entry.say(f"exporting {entry.spec.weights}")
        (folder := stage / NETWORKS_DIR / entry.name).mkdir(parents=True)
        if takes_tensors and entry.name == "model":
            # Imported here, since onnx is slow to import.
            from servekit.packaging.export.tensors.network import export_tensor_network

            exported = export_tensor_network(entry, source, folder, stage / EXAMPLE_FILE)
        else:
            refuse_unused_keys(entry, source)
            exported = _exporter(record.task if entry.name == "model" else None)(
                entry, source, folder
            )
        record.networks[entry.name], engines[entry.name] = exported

    for entry, _ in inputs.networks:
        check_handler_scores(entry, stage, record, engines)
    recorder = Recorder(stage, record, engines)
    ocr = OcrPrecisions(recorder, [entry for entry, _ in inputs.networks])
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
        choose_engine(
            entry,
            record.networks[entry.name],
            folder,
            recorder,
            probe,
            task_named(record.task),
            ocr,
        )


def _exporter(task: str | None) -> Callable[..., tuple[NetworkRecord, Engine]]:
    """The same weights may be a classifier or an embedder, so the handler's task decides."""
    if task == "detector":
        from servekit.packaging.export.detection import export_detector  # imports torchvision

        return export_detector
    return export_embedder if task == "embedder" else export_reference
