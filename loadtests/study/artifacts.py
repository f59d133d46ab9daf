"""One model's weights, in each form that a server needs."""

import json
import shutil
import zipfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from loadtests.study.design import ModelName
from loadtests.study.random_weights import random_network
from loadtests.study.servers.config import EngineName
from loadtests.study.servers.model import NETWORK, WEIGHTS_FILE, read_labels
from servekit.common.archive import MANIFEST_FILE, Archive
from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.common.terminal import say
from servekit.packaging.builder import build_archive
from servekit.packaging.export.variants import TORCH_FP32
from servekit.packaging.spec.model_file import read_model_file
from servekit.packaging.weights.sources import HubRefused
from servekit.runtime.record import RECORD_FILE, Record

ROOT = Path(__file__).parents[2]
_SERVERS = Path(__file__).parent / "servers"
_STOCK_MODEL = """import timm
from torch import nn


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(timm.create_model({name!r}, num_classes={classes}))

    def load_state_dict(self, state):
        return self[0].load_state_dict(state)
"""
_LOADER = "servekit/runtime/loader.py"
# Put at the end of the bundled loader, this rebinds the function that opens each network.
_SIMULATED_LOADING = "\nfrom loadtests.study.servers.simulation import load_network\n"


@dataclass(frozen=True)
class _ProjectWithOwnStore(Project):
    own_store: Path = Path()

    @property
    def store(self) -> Path:
        return self.own_store


class ModelArtifacts:
    """Builds the project's YAML into a folder under `work`. `int8` overrides its precision."""

    def __init__(
        self, project: Project, model: ModelName, work: Path, random: bool, int8: bool = False
    ) -> None:
        self._folder = (
            work / model / ("random" if random else "own") / ("int8" if int8 else "as-is")
        )
        self._folder.mkdir(parents=True, exist_ok=True)
        file = read_model_file(project, project.model_file(model))
        if list(file.spec.networks) != ["model"]:
            raise file.error(("networks",), "the study needs one network, named `model`.")
        network = file.spec.networks["model"]
        if int8:
            network = network.model_copy(update={"precision": "int8"})
        if random or network.weights.lower() == "random":
            network, random = random_network(model, work / model, network), True
        self.is_random = random
        path, built = self._folder / f"{model}.mar", project.store / f"{model}.mar"
        if built.exists() and not (path.exists() or random):
            shutil.copyfile(built, path)  # most likely up to date, which saves a build
        spec = file.spec.model_copy(update={"networks": {"model": network}})
        file = replace(file, project=_ProjectWithOwnStore(project.root, self._folder), spec=spec)
        try:
            self.record = build_archive(file, lambda line: say(f"{model}: {line}"))
        except HubRefused as error:
            raise UserError(f"{error} For the study alone, add --random-weights.") from None
        self.archive = Archive.read(path)

    @cached_property
    def unpacked(self) -> Path:
        """A folder with the archive's files, and with its weights as a state dict."""
        shutil.rmtree(folder := self._folder / "unpacked", ignore_errors=True)
        self.archive.extract(folder)
        program = torch.export.load(folder / NETWORK / TORCH_FP32.file)
        torch.save(dict(program.state_dict), folder / WEIGHTS_FILE)
        return folder

    @cached_property
    def labels(self) -> list[str]:
        return read_labels(self.unpacked)

    def servekit_archive(self, engine: EngineName, on_torch: bool) -> Path:
        record: Record = self.record.model_copy(deep=True)
        record.device = "cuda" if engine == "cuda" else "cpu"
        if on_torch:
            record.networks["model"].tuned = TORCH_FP32
        changed = {RECORD_FILE: record.model_dump_json()}
        if engine == "simulated":
            loader = (self.unpacked / _LOADER).read_text(encoding="utf-8")
            changed |= _server_sources() | {_LOADER: loader + _SIMULATED_LOADING}
        name = f"servekit-{'torch' if on_torch else engine}.mar"
        return self.archive.copy_with(changed, self._folder / name).path

    def stock_archive(self, engine: EngineName) -> Path:
        on_gpu, runs_on_torch = engine == "cuda", engine in ("eager", "cuda")
        model = {"modelName": self.record.name, "modelVersion": "1", "configFile": "config.yaml"}
        files = {
            "index_to_name.json": json.dumps(dict(enumerate(self.labels))),
            "config.yaml": f"deviceType: {'gpu' if on_gpu else 'cpu'}\nresponseTimeout: 600",
        }
        if runs_on_torch:
            model |= {"handler": "image_classifier", "modelFile": "model.py"}
            model["serializedFile"] = WEIGHTS_FILE
            files["model.py"] = _STOCK_MODEL.format(name=self.record.name, classes=len(self.labels))
        else:
            model["handler"] = "stock_handler.py"
            files |= _server_sources()
            files["stock_handler.py"] = (_SERVERS / "stock_handler.py").read_text(encoding="utf-8")
        files[MANIFEST_FILE] = json.dumps({"runtime": "python", "model": model})
        path = self._folder / f"stock-{engine}.mar"
        with zipfile.ZipFile(path, "w") as mar:
            for name, text in files.items():
                mar.writestr(name, text)
            if runs_on_torch:
                mar.write(self.unpacked / WEIGHTS_FILE, WEIGHTS_FILE)
        return path


def _server_sources() -> dict[str, str]:
    return {
        path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
        for path in _SERVERS.glob("*.py")
    }
