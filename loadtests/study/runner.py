"""Runs one table's servers, one at a time. The others stay suspended, to save starting them."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

from loadtests.study.artifacts import ModelArtifacts
from loadtests.study.catalog import REQUIREMENTS, SERVEKIT_TORCH, ServerSpec
from loadtests.study.design import SIMULATED_MS, Design, Table
from loadtests.study.environments import python_with
from loadtests.study.instances import (
    LOG_FILE,
    EngineInstance,
    ScriptInstance,
    ServerInstance,
    TorchServeInstance,
)
from loadtests.study.label_check import LabelCheck, ServerFailed, predict_labels
from loadtests.study.photos import Photos
from loadtests.study.servers.config import Config, EngineName
from servekit.common.memory import available_mib
from servekit.common.project import Project
from servekit.tuning.space import Candidate

_MEMORY_MARGIN = 2  # a new server starts with this many times the largest one's memory free


@dataclass
class BenchmarkRunner:
    project: Project
    design: Design
    table: Table
    artifacts: ModelArtifacts
    photos: Photos
    label_check: LabelCheck
    environments: Path
    scratch: Path  # a self-clearing folder, whose end stops the servers
    logs: Path  # a failed server's log is copied here

    def __post_init__(self) -> None:
        self._instances: dict[tuple[ServerSpec, Candidate], ServerInstance] = {}
        self._largest_mib = 0.0
        self._archive_for = cache(self._make_archive)

    @contextmanager
    def running(self, spec: ServerSpec, setting: Candidate) -> Iterator[ServerInstance]:
        """Start or resume a server for the block. A new one must first pass the label check."""
        key = spec, setting
        try:
            if server := self._instances.get(key):
                server.resume()
                if server.target:  # reloads the memory pages that it lost while suspended
                    images = list(self.label_check.images.values())
                    predict_labels(server.target, images[: setting.workers])
            else:
                self._free_memory()
                server = self._instances[key] = self._create(spec, setting)
                server.start(self.photos.folder)
                if server.target:
                    self.label_check.run(server.target)
            yield server
            self._largest_mib = max(self._largest_mib, server.memory_mib())
            server.suspend()
        except ServerFailed:
            if server and (log := server.folder / LOG_FILE).exists():
                (kept := self.logs / spec.key).mkdir(parents=True, exist_ok=True)
                shutil.copy(log, kept)
            self._stop(key)
            raise

    def keep_only(self, spec: ServerSpec, setting: Candidate) -> None:
        """Stop this server's instances that have other settings."""
        for other_spec, other_setting in list(self._instances):
            if other_spec == spec and other_setting != setting:
                self._stop((spec, other_setting))

    def _stop(self, key: tuple[ServerSpec, Candidate]) -> None:
        if server := self._instances.pop(key, None):
            server.stop()

    def _free_memory(self) -> None:
        """Stop the oldest servers. A GPU's memory can't be seen, so each server gets all of it."""
        on_gpu = self.table == "accelerator" and not self.design.is_simulated(self.table)
        while self._instances and (on_gpu or available_mib() < _MEMORY_MARGIN * self._largest_mib):
            self._stop(next(iter(self._instances)))

    def _engine(self, spec: ServerSpec) -> EngineName:
        if self.table == "accelerator":
            return "simulated" if self.design.is_simulated(self.table) else "cuda"
        return "archive" if self.table == "int8" or spec.kind == "engine" else "eager"

    def _create(self, spec: ServerSpec, setting: Candidate) -> ServerInstance:
        python = Path(sys.executable)
        if name := spec.environment:
            python = python_with(REQUIREMENTS[name], self.environments / name)
        folder = Path(mkdtemp(dir=self.scratch))
        config = Config(
            model=self.design.model,
            engine=self._engine(spec),
            unpacked=str(self.artifacts.unpacked),
            scratch=str(folder),
            same_decoding=self.design.same_decoding,
            simulated_ms=SIMULATED_MS[self.design.model],
            workers=setting.workers,
            threads=setting.threads,
            one_model=setting.shared_engine,
            batch_size=setting.batch_size,
            delay_ms=setting.delay_ms,
        )
        if spec.module:
            kind = EngineInstance if spec.kind == "engine" else ScriptInstance
            return kind(spec, setting, config, folder, python)
        archive = self._archive_for(spec)
        return TorchServeInstance(spec, setting, config, folder, python, self.project, archive)

    def _make_archive(self, spec: ServerSpec) -> Path:
        if spec.kind == "stock":
            return self.artifacts.stock_archive(self._engine(spec))
        return self.artifacts.servekit_archive(self._engine(spec), spec.key == SERVEKIT_TORCH)
