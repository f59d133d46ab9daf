"""How a model's networks are exported, and how their lower precisions are made and judged."""

import importlib
from collections.abc import Callable
from pathlib import Path

from servekit.packaging.export.gates import Trials
from servekit.packaging.export.precisions import check_bf16, write_int8
from servekit.packaging.export.proof import Exported
from servekit.packaging.export.recorder import Call
from servekit.packaging.export.reference import export_reference
from servekit.packaging.export.variants import NO_BF16, OPENVINO_BF16, OPENVINO_INT8
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.weights.sources import Source
from servekit.runtime.engines import has_bf16
from servekit.runtime.record import Variant
from servekit.tasks.base import Task


class Exporter:
    """Exports networks as they are. A task's own exporter overrides either step."""

    def export(self, entry: NetworkEntry, source: Source, folder: Path) -> Exported:
        """Write the reference graph of the network named `model`."""
        return export_reference(entry, source, folder)

    def lower_precisions(
        self, trials: Trials, probe: Call, note: Callable[[str], None]
    ) -> dict[Variant, list[Call]]:
        """Write the variants that the YAML asks for and that pass their gate, the fastest last.
        Each comes with calls on which it must also answer as the reference did."""
        precision = trials.entry.spec.precision
        if precision == "auto":
            return {}
        if trials.record.varying_shapes:
            raise trials.entry.error(
                "precision", "its gate needs the ocr handler's reply. Use fp32."
            )
        if precision == "int8":
            return {OPENVINO_INT8: write_int8(trials)}
        if not has_bf16():
            note(NO_BF16)
            return {}
        check_bf16(trials)
        return {OPENVINO_BF16: [probe]}


def exporter_of(task: Task) -> Exporter:
    if task.exporter is None:
        return Exporter()
    module, _, name = task.exporter.rpartition(".")
    exporter: Exporter = getattr(importlib.import_module(module), name)()
    return exporter
