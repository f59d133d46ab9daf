"""Runs another server beside servekit's, for a benchmark."""

import os
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx

from servekit.common.errors import UserError
from servekit.common.memory import in_session
from servekit.common.polling import wait_until
from servekit.server import launch
from servekit.server.config.settings import Settings

_START_SECONDS = 300
# servekit's, since TorchServe's own logs several lines a request.
_LOG_CONFIG = Path(launch.__file__).with_name("log4j2.xml")


def stock_command(settings: Settings, folder: Path, store: Path) -> list[str]:
    """The command that starts TorchServe with none of servekit's front."""
    settings.write(config := folder / "stock.properties")
    frontend = launch.installed_jar().parent
    command = [launch.find_java(), f"-Dmodel_server_home={frontend.parents[1]}"]
    command += [f"-Djava.io.tmpdir={folder}", *settings.properties["vmargs"].split()]
    command += [f"-Dlog4j.configurationFile={_LOG_CONFIG}", "-cp", f"{frontend}/*"]
    command += ["org.pytorch.serve.ModelServer", "--python", sys.executable, "-ncs"]
    return [*command, "-f", str(config), "-s", str(store)]


@contextmanager
def rival(command: Sequence[str | Path], folder: Path, ready_url: str) -> Iterator[int]:
    """Run a server in a session of its own, and end all of that session's processes after."""
    libraries = [sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH")]
    variables = {
        "LOG_LOCATION": str(folder),
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),  # Triton links libpython
    }
    with (log := folder / "rival.log").open("a") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | variables,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    is_up = partial(_answers, ready_url)
    try:
        wait_until(lambda: process.poll() is not None or is_up(), _START_SECONDS, interval=0.5)
        if not is_up():
            raise UserError(f"A rival did not start. See {log}.")
        yield process.pid
    finally:
        for pid in in_session(process.pid):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        process.wait()


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False
