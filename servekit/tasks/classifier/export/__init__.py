"""Exporting a classifier, with the labels and the preprocessing that its graph may carry."""

from pathlib import Path

from servekit.packaging.export.exporter import Exporter
from servekit.packaging.export.proof import Exported
from servekit.packaging.export.reference import export_reference
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.spec.schema import PreprocessSpec
from servekit.packaging.weights.graph_metadata import read_metadata
from servekit.packaging.weights.sources import Source


class ClassifierExporter(Exporter):
    def export(self, entry: NetworkEntry, source: Source, folder: Path) -> Exported:
        metadata = read_metadata(entry, source)
        if metadata.task == "classify":
            given = (entry.spec.preprocess or PreprocessSpec()).model_dump(exclude_none=True)
            entry = entry.with_keys(preprocess=metadata.preprocess.model_copy(update=given))
        elif metadata.task:
            raise entry.error(
                "weights", f"this export's task is {metadata.task!r}. Use `handler: detector`."
            )
        return export_reference(entry, source, folder, metadata.labels)
