"""Exporting a detector, with the facts that its handler needs about its input and outputs."""

from pathlib import Path

from servekit.packaging.export import reference
from servekit.packaging.export.exporter import Exporter
from servekit.packaging.export.proof import Exported
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.weights.sources import Source
from servekit.runtime.engines import open_engine
from servekit.runtime.engines.torch_programs import load_script
from servekit.runtime.record import DETECTION_FILE
from servekit.tasks.detector.export import graphs, modules, weights


class DetectorExporter(Exporter):
    def export(self, entry: NetworkEntry, source: Source, folder: Path) -> Exported:
        entry.refuse(["activation", "head", "ignore"], "a detector does not use it")
        if entry.spec.preprocess and entry.spec.preprocess.crop:
            raise entry.error("preprocess", "a detector sees the whole image. Remove `crop`.")
        record, labels = reference.new_record(entry, source), reference.yaml_labels(entry)
        record.has_boxes = True
        script = load_script(source.path) if source.kind == "script" else None
        if source.kind == "transformers":
            facts = modules.export_transformers(entry, source.path.parent, labels, record, folder)
        elif source.kind in ("torchvision", "state_dict", "random"):
            module, labels = weights.load_torchvision_detector(entry, source, labels)
            facts = modules.export_torchvision(entry, module, labels, record, folder)
        elif script is not None and "List" in str(script.forward.schema.arguments[1].type):
            facts = modules.export_torchvision(entry, script, labels, record, folder)
        elif source.kind in ("onnx", "pt2", "script"):
            facts = graphs.export_graph(entry, source, labels, record, folder)
        else:
            raise entry.error("weights", "these are not an object detector's weights.")
        entry.say(f"outputs: {facts.layout.name}; input: {facts.fitting}")
        (folder / DETECTION_FILE.format(entry.name)).write_text(facts.to_json(), "utf-8")
        reference.write_labels(folder, facts.labels)
        engine = open_engine(folder, record, record.reference, threads=1)
        return Exported(record, engine, facts.library)
