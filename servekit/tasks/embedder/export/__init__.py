"""Exporting a network as an embedder: without its classifier, and pooled to one vector."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from servekit.common.samples import photo
from servekit.packaging.export.exporter import Exporter
from servekit.packaging.export.preprocessing.recipes import describe_recipe
from servekit.packaging.export.preprocessing.verification import verified_recipe
from servekit.packaging.export.proof import Exported, Library
from servekit.packaging.export.reference import GRAPHS, checked_outputs, copy_graph, new_record
from servekit.packaging.export.torch_modules import export_module
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.weights.loaded import LoadedModule
from servekit.packaging.weights.sources import Source
from servekit.runtime.engines import open_engine
from servekit.runtime.media.fitting import fit
from servekit.tasks.embedder import TASK
from servekit.tasks.embedder.export.backbones import load_backbone


class EmbedderExporter(Exporter):
    def export(self, entry: NetworkEntry, source: Source, folder: Path) -> Exported:
        entry.refuse(["labels", "activation"], "an embedder does not use it")
        record, library = new_record(entry, source), None
        if source.kind in GRAPHS:
            copy_graph(entry, source, record, folder)
        else:
            loaded = load_backbone(entry, source)
            record.preprocess = verified_recipe(entry, loaded.preprocessing)
            export_module(entry, loaded.module, record, folder)
            library = None if entry.spec.preprocess else _embedding_library(loaded)
        engine = open_engine(folder, record, record.reference, threads=1)
        if recipe := record.preprocess:
            entry.say(f"preprocessing: {describe_recipe(recipe)}")
            checked_outputs(entry, engine, recipe, None)
            outputs = engine.run(fit(photo("cat"), recipe)[None])
            if not (sizes := [each.size for each in outputs if np.squeeze(each[0]).ndim == 1]):
                raise entry.error(
                    "weights",
                    f"none of the outputs {[list(each.shape) for each in outputs]} is one vector "
                    "for each image. Export the model with its pooling inside.",
                )
            entry.say(f"the embedding has {sizes[0]:,} numbers")
        return Exported(record, engine, library)


def _embedding_library(loaded: LoadedModule) -> Library | None:
    if (transform := loaded.preprocessing.transform) is None:
        return None

    @torch.inference_mode()
    def answer(image: Image) -> Any:
        return {"embedding": loaded.module(transform(image)[None]).flatten().tolist()}

    return Library(loaded.preprocessing.origin, answer, TASK.agreement, "the cosine", 0.99, {})
