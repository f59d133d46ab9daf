"""Turning a traffic file's rows into Models, with profiles from the cache or measured now."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from servekit.bench.load.plan import Target
from servekit.bench.load.targets import prepare
from servekit.bench.load.traffic_file import Demand
from servekit.common.archive import MANIFEST_FILE, Archive
from servekit.common.digests import digest, visible_files
from servekit.common.errors import UserError
from servekit.common.files import replace_file
from servekit.common.hardware import this_machine
from servekit.common.project import Project
from servekit.planning.other_load import OtherLoad
from servekit.planning.profiler import Profiler
from servekit.planning.workload import Model, Profile
from servekit.runtime.record import LABELS_FILE, NETWORKS_DIR, RECORD_FILE
from servekit.server.archives.selection import Selection
from servekit.server.config.settings import Settings
from servekit.server.private import private_server
from servekit.server.process import Server
from servekit.supervisor.checks import installation

_RECORD_KEYS = {"handler", "options", "limits", "device", "workers", "threads", "shared_engine"}
_NETWORK_KEYS = {"preprocess", "tuned", "activation"}


def find_archives(
    project: Project, demands: Sequence[Demand], warn: Callable[[str], None]
) -> dict[str, Archive]:
    """The archives that `serve` would start with, so a deployed version counts."""
    names = [each.model for each in demands]
    found = {each.name: each for each in Selection(project, names, False, warn).archives}
    if missing := [name for name in names if name not in found]:
        raise UserError(
            f"`servekit serve {missing[0]}` would serve no model of that name. Rename or deploy "
            "its archive, or remove its row."
        )
    return {name: found[name] for name in names}


def target_on(server: Server, model: str) -> Target:
    state = server.state
    return Target(model=model, urls=[state.inference_url], management_url=state.management_url)


class Profiles:
    def __init__(self, project: Project, other_load: OtherLoad) -> None:
        self._project, self._other_load = project, other_load
        self._settings = Settings.read(project.config)
        self._machine = [installation(), this_machine().model_dump()]
        self._images_key = cache(_images_key)
        self._known: dict[str, Profile] = {}

    def model(self, demand: Demand, archive: Archive) -> Model:
        record, settings = archive.record, self._settings
        is_fixed = "minWorkers" in settings.of_archive(archive) or settings.number(
            "default_workers_per_model", 0
        )
        return Model(
            demand.model,
            demand.rate,
            demand.p99_ms,
            self.profile(archive, demand.images),
            priority=record.priority if record else "normal",
            is_auto=bool(record and record.workers == "auto" and not is_fixed),
            is_pinned=bool(record and record.sleep == "never"),
        )

    def profile(self, archive: Archive, images: Path | None) -> Profile:
        settings = self._settings
        shared = {k: v for k, v in settings.properties.items() if not k.endswith("_address")}
        config = [shared | {"models": None}, settings.of_archive(archive)]
        key = digest([graph_key(archive), self._images_key(images), config, self._machine])
        path = self._project.state / "profiles" / f"{key[:24]}.json"
        if key not in self._known:
            with suppress(OSError, ValueError):  # missing, or of another format
                self._known[key] = Profile.model_validate_json(path.read_bytes())
        if key not in self._known or self._known[key].other_load > self._other_load.limit:
            self._known[key] = self._measure(archive, images)
            path.parent.mkdir(exist_ok=True)
            replace_file(path, self._known[key].model_dump_json().encode())
        return self._known[key]

    def _measure(self, archive: Archive, images: Path | None) -> Profile:
        say = self._other_load.say
        say(f"Profiling {archive.name} with {images or 'the sample images'}")
        with private_server(self._project, [archive]) as server:
            timeout = server.client.timeout
            target = prepare(target_on(server, archive.name), images, timeout, server=server)
            profile, share = self._other_load.measure(server, Profiler(server, target, say).measure)
        return profile.model_copy(update={"other_load": share})


def graph_key(archive: Archive) -> object:
    """What decides an archive's speed and size. Its name, labels and weights' values do not."""
    if not (record := archive.record):
        return archive.digest()
    files: dict[str, int] = {}
    sizes = archive.sizes()
    for name, checksum in archive.checksums().items():
        path = PurePosixPath(name)
        if path.parts[0] != NETWORKS_DIR:
            files[name] = 0 if name in (MANIFEST_FILE, RECORD_FILE) else checksum
        elif path.name != LABELS_FILE:  # sizes vary a little with the names inside a file
            files[name] = round(sizes[name] ** 0.5 / 10) if path.suffix != ".xml" else checksum
    networks = [each.model_dump(include=_NETWORK_KEYS) for each in record.networks.values()]
    # The weights of a pipeline decide how often its steps run.
    version = record.version if record.steps else None
    return [files, record.model_dump(include=_RECORD_KEYS), networks, version]


def _images_key(images: Path | None) -> str:
    files = visible_files(images) if images else []
    return digest([(file.name, file.stat().st_size) for file in files])
