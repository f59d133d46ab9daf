"""Writing the files that the JVM reads into its own temp folder, and starting the JVM."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.runtime.cores import available_cores
from servekit.runtime.record import EXAMPLE_FILE
from servekit.server.config.settings import Settings
from servekit.server.fleet.messages import SETUP_FILE, Setup
from servekit.server.fleet.unpacking import prune, unpack
from servekit.server.front.build import FrontUnavailable, front_jar
from servekit.server.launch import find_java, installed_jar, java_command, java_environment
from servekit.server.monitoring.logs import Logs

# Up to this many models all load at the start. In a larger fleet, checked ones start asleep.
SMALL_FLEET = 8
# Workers' sockets are in the temp folder, and a socket's path can't exceed about 100 bytes.
_MAX_TEMP_PATH = 80


def unpack_all(
    project: Project, archives: Sequence[Archive], settings: Settings, check: Callable[[], None]
) -> list[Path]:
    """Unpack the archives in parallel, calling `check` before each. Names every damaged one."""
    has_gpu = bool(settings.machine().gpus)

    def attempt(archive: Archive) -> Path | UserError:
        check()
        try:
            return unpack(project, archive.path, has_gpu)
        except UserError as error:
            return error

    with ThreadPoolExecutor(available_cores()) as pool:
        results = list(pool.map(attempt, archives))
    folders = [each for each in results if isinstance(each, Path)]
    if len(folders) < len(results):
        raise UserError("\n".join(str(each) for each in results if isinstance(each, UserError)))
    prune(project, in_use=folders)
    return folders


def spawn(
    project: Project,
    archives: Sequence[Archive],
    folders: Sequence[Path],
    settings: Settings,
    temp: Path,
) -> int:
    """Start the JVM on the archives' unpacked folders, and return its process id."""
    (store := temp / "store").mkdir()
    links = []
    for archive, folder in zip(archives, folders, strict=True):
        keep_example(archive, folder, temp)
        links.append(link_archive(archive, folder, temp))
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
    settings.write(config := temp / "config.properties")
    front = temp / "front.jar"
    try:
        front.write_bytes(front_jar(find_java(), installed_jar()))
    except FrontUnavailable as error:
        settings.warnings.append(
            "Running plain TorchServe, with no health routes, memory budget or safe draining. A "
            f"flood of large uploads can stall this server: {error}"
        )
    command = java_command(settings, config, store, front, temp)
    logs = Logs(project)
    logs.begin()
    if settings.needs_token:
        # TorchServe would write the keys first, and only then restrict the file's permissions.
        key_file(project).unlink(missing_ok=True)
        key_file(project).touch(0o600)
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
    for link, target in ((f"{archive.name}.mar", archive.path.resolve()), (name, folder)):
        (temp / "store" / link).unlink(missing_ok=True)
        (temp / "store" / link).symlink_to(target)
    return name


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


def key_file(project: Project) -> Path:
    return project.root / "key_file.json"  # TorchServe writes it in its working directory


def new_temp_folder(project: Project) -> Path:
    """Prefer the project's folder if its path is short enough: systems delete old files in /tmp."""
    parents = (project.state.resolve(), Path(tempfile.gettempdir()), Path("/tmp"))
    name_length = len("/servekit-12345678")
    short = (each for each in parents if len(bytes(each)) + name_length <= _MAX_TEMP_PATH)
    parent = next(each for each in short if os.pathsep not in str(each))  # for the class path
    return Path(tempfile.mkdtemp(prefix="servekit-", dir=parent))
