"""Writing the files that the JVM reads into its own temp folder, and starting the JVM."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.runtime.cores import available_cores
from servekit.runtime.record import EXAMPLE_FILE
from servekit.server.archives.unpacking import prune, unpack
from servekit.server.config.settings import Settings
from servekit.server.config.tokens import TOKEN_FILE, Tokens
from servekit.server.launch import java_command, java_environment
from servekit.server.monitoring.logs import Logs
from servekit.supervisor.messages import SETUP_FILE, Setup

# Up to this many models all load at the start. In a larger fleet, checked ones start asleep.
SMALL_FLEET = 8
# Workers' sockets are in the temp folder, and a socket's path can't exceed about 100 bytes.
_MAX_TEMP_PATH = 80


def unpack_all(
    project: Project, archives: Sequence[Archive], settings: Settings, check: Callable[[], None]
) -> tuple[dict[str, Path], dict[str, str]]:
    """Unpack the archives in parallel, calling `check` before each. Returns the folders by model,
    and the errors of the damaged archives by path."""
    has_gpu = bool(settings.machine().gpus)
    folders: dict[str, Path] = {}
    errors: dict[str, str] = {}

    def attempt(archive: Archive) -> None:
        check()
        try:
            folders[archive.name] = unpack(project, archive.path, has_gpu)
        except UserError as error:
            errors[str(archive.path)] = str(error)

    with ThreadPoolExecutor(4 * available_cores()) as pool:  # most of it is waiting for the disk
        list(pool.map(attempt, archives))
    prune(project, in_use=folders.values())
    return folders, errors


def spawn(
    project: Project,
    archives: Sequence[Archive],
    folders: Mapping[str, Path],
    settings: Settings,
    front: bytes,
    temp: Path,
) -> int:
    """Start the JVM on the archives' unpacked folders, and return its process id."""
    (store := temp / "store").mkdir()
    links = []
    for archive in archives:
        keep_example(archive, folders[archive.name], temp)
        links.append(link_archive(archive, folders[archive.name], temp))
    settings.properties["load_models"] = ",".join(links)
    if settings.key_pair:
        certificate, key = settings.key_pair.write(temp)
        settings.properties |= {"certificate_file": str(certificate), "private_key_file": str(key)}
        settings.properties.pop("keystore", None)  # it would override them
    settings.properties.setdefault("model_metrics_auto_detect", "true")
    settings.follow_renamed(archives)
    (temp / SETUP_FILE).write_text(_setup(archives, settings).model_dump_json())
    settings.resolve_auto_workers(archives, machine := settings.machine())
    settings.properties["number_of_gpu"] = str(len(machine.gpus))  # it would count -1 as a GPU
    if settings.needs_token:
        (tokens := Tokens.of(project)).write(temp / TOKEN_FILE)
        tokens.write_key_file(project)
    unchecked = settings.properties | {"disable_token_authorization": "true"}  # the front checks
    replace(settings, properties=unchecked).write(config := temp / "config.properties")
    (jar := temp / "front.jar").write_bytes(front)
    command = java_command(settings, config, store, jar, temp)
    logs = Logs(project)
    logs.begin()
    with logs.console.open("wb") as console:
        return subprocess.Popen(
            command,
            cwd=project.root,
            env=java_environment(settings, temp, logs.folder.resolve()),
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ).pid


def link_archive(archive: Archive, folder: Path, temp: Path) -> str:
    """Link an archive and its unpacked folder into the JVM's store. Returns the folder's name."""
    name = f"{archive.name}-{folder.name[:12]}"
    # The management API can register the .mar again, after it has removed the model.
    links = {temp / "store" / f"{archive.name}.mar": archive.path, temp / "store" / name: folder}
    for link, target in (links | {source_link(folder, temp): archive.path}).items():
        link.unlink(missing_ok=True)
        link.symlink_to(target.resolve())
    return name


def source_link(folder: Path, temp: Path) -> Path:
    """The link to the archive that a folder was unpacked from."""
    return temp / f"{folder.name}.source"


def keep_example(archive: Archive, folder: Path, temp: Path) -> None:
    link, new = example_path(temp, archive.name), temp / "example.new"
    if archive.record:
        new.unlink(missing_ok=True)
        new.symlink_to(folder / EXAMPLE_FILE)
        new.replace(link)
    else:
        link.unlink(missing_ok=True)


def _setup(archives: Sequence[Archive], settings: Settings) -> Setup:
    configured = settings.per_model().items()
    return Setup(
        budget=settings.budget,
        cores=available_cores(),
        loads_all=len(archives) <= SMALL_FLEET,
        all_fixed=bool(settings.number("default_workers_per_model", 0)),
        fixed={name for name, each in configured if any("minWorkers" in k for k in each.values())},
    )


def example_path(temp: Path, model: str) -> Path:
    return temp / f"{model}.example"


def new_temp_folder(project: Project) -> Path:
    """Prefer the project's folder if its path is short enough: systems delete old files in /tmp."""
    parents = (project.state.resolve(), Path(tempfile.gettempdir()), Path("/tmp"))
    name_length = len("/servekit-12345678")
    short = (each for each in parents if len(bytes(each)) + name_length <= _MAX_TEMP_PATH)
    parent = next(each for each in short if os.pathsep not in str(each))  # for the class path
    return Path(tempfile.mkdtemp(prefix="servekit-", dir=parent))
