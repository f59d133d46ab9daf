"""The model being tuned: its present settings, and copies of its archive with other ones."""

import json
import os
import shutil
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from servekit.archive import MANIFEST_FILE, Archive
from servekit.bench.tuning.space import DELAYS_MS, Candidate, Layout
from servekit.build.model_file import ModelFile, read_model_file
from servekit.errors import UserError
from servekit.hardware import this_machine
from servekit.project import Project
from servekit.runtime.record import RECORD_FILE, Hardware
from servekit.runtime.types import Json
from servekit.server.settings import Settings

_CONFIG_FILE = "model-config.yaml"
_TORCHSERVE_DELAY_MS = 100


@dataclass(frozen=True)
class Subject:
    archive: Archive
    file: ModelFile | None  # None where there is only the archive
    config: Json  # TorchServe's settings for it
    hardware: Hardware
    auto_workers: int

    @classmethod
    def find(cls, project: Project, model: str) -> "Subject":
        archive = Archive.read(project.archive_path(model))
        server, hardware = Settings.read(project.config), this_machine()
        file = None
        is_in_store = archive.path.resolve() == (project.store / f"{archive.name}.mar").resolve()
        if archive.record and is_in_store and archive.name in project.model_names():
            file = read_model_file(project, project.model_file(archive.name))
        # The YAML may be ahead of the archive, and its settings are the ones to beat.
        own = file.spec.torchserve_settings() if file else _packed_config(archive)
        config = _server_config(server, archive) | own
        configured = server.number("default_workers_per_model", 0)
        auto_workers = configured or len(hardware.gpus) or hardware.cores
        return cls(archive, file, config, hardware, auto_workers)

    @property
    def current(self) -> Candidate:
        workers = self._number("minWorkers", 0)
        if not 0 < workers <= self._number("maxWorkers", 0):
            workers = self.auto_workers
        if ours := (self.file.spec if self.file else self.archive.record):
            threads = self._auto_threads(workers) if ours.threads == "auto" else ours.threads
        else:
            inherited = os.environ.get("OMP_NUM_THREADS", "")
            threads = max(1, int(inherited)) if inherited.isdecimal() else 1
        delay = self._number("maxBatchDelay", _TORCHSERVE_DELAY_MS)
        return Candidate.of(Layout(workers, threads), self._number("batchSize", 1), delay)

    def keys_for(self, winner: Candidate, queue_size: int) -> Json:
        """What to set: in the model's YAML, or in a foreign archive's model-config.yaml."""
        if self.archive.record is None:
            return _torchserve_keys(winner, queue_size)
        ours = self.file.spec if self.file else self.archive.record
        keys: Json = {"batchSize": winner.batch_size}
        # `auto` stays where it already means the winner, so that it still follows the machine.
        if not (ours.threads == "auto" and winner.threads == self._auto_threads(winner.workers)):
            keys = {"threads": winner.threads} | keys
        if not (ours.workers == "auto" and winner.workers == self.auto_workers):
            keys = {"workers": winner.workers} | keys
        if winner.batch_size > 1:
            keys["maxBatchDelay"] = winner.delay_ms
        return keys | {"jobQueueSize": queue_size, "tunedFor": self.hardware.model_dump()}

    def repack(self, candidate: Candidate, queue_size: int, path: Path) -> Archive:
        """Everything but the settings is copied as it is."""
        with zipfile.ZipFile(self.archive.path) as old, zipfile.ZipFile(path, "w") as new:
            manifest = json.loads(old.read(MANIFEST_FILE))
            config_file = manifest["model"].setdefault("configFile", _CONFIG_FILE)
            changed = {
                MANIFEST_FILE: json.dumps(manifest),
                config_file: yaml.safe_dump(self.config | _torchserve_keys(candidate, queue_size)),
            }
            if record := self.archive.record:
                settings = candidate.layout._asdict() | {"batch_size": candidate.batch_size}
                changed[RECORD_FILE] = record.model_copy(update=settings).model_dump_json()
            for name, text in changed.items():
                new.writestr(name, text)
            for entry in old.infolist():
                if entry.filename not in changed and not entry.is_dir():
                    large = entry.file_size > zipfile.ZIP64_LIMIT
                    with (
                        old.open(entry) as a,
                        new.open(entry.filename, "w", force_zip64=large) as b,
                    ):
                        shutil.copyfileobj(a, b)
        return Archive.read(path)

    def _auto_threads(self, workers: int) -> int:
        return max(1, self.hardware.cores // workers)

    def _number(self, key: str, default: int) -> int:
        """TorchServe takes anything but a positive whole number as unset."""
        value = self.config.get(key)
        return value if type(value) is int and value > 0 else default


def _torchserve_keys(candidate: Candidate, queue_size: int) -> Json:
    return {
        "minWorkers": candidate.workers,
        "maxWorkers": candidate.workers,
        "batchSize": candidate.batch_size,
        "maxBatchDelay": candidate.delay_ms or DELAYS_MS[0],
        "jobQueueSize": queue_size,
    }


def _packed_config(archive: Archive) -> Json:
    try:
        with zipfile.ZipFile(archive.path) as mar:
            name = json.loads(mar.read(MANIFEST_FILE))["model"].get("configFile")
            return dict(yaml.safe_load(mar.read(name)) or {}) if name else {}
    except (KeyError, ValueError, TypeError, yaml.YAMLError) as error:
        raise UserError(
            f"Can't read the settings in {archive.path} ({error}). Build it again."
        ) from None


def _server_config(server: Settings, archive: Archive) -> Json:
    """What config.properties says of this model, which the archive's own settings outrank."""
    config: Json = {
        f"{kind}Timeout": server.number(f"default_{kind}_timeout", 120)
        for kind in ("response", "startup")
    }
    with suppress(LookupError, ValueError, TypeError):
        config |= json.loads(server.properties["models"])[archive.name][archive.version]
    return config
