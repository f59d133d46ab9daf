"""What the tests share: project folders, drawn images and a network small enough to build fast."""

import io
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import yaml
from PIL import Image

from servekit.common.loaded_archive import LoadedArchive
from servekit.common.project import Project
from servekit.packaging.builder import build_archive
from servekit.packaging.scaffold import create_project
from servekit.packaging.spec.model_file import read_model_file
from servekit.server.process import Server

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
PATH = os.pathsep.join(
    map(str, [BIN, ROOT / ".servekit/tools/bin", os.environ["PATH"], "/usr/sbin"])
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every command compiles servekit again
ENVIRONMENT = os.environ | {"PATH": PATH, "NO_PROXY": "*"}
COLOURS = ["red", "green", "blue"]
UNIT_PREPROCESS = {"size": 32, "mean": 0, "std": 1}


def shared_data(name):
    folder = Path(os.environ.get("SERVEKIT_TEST_DATA", ROOT.parent / "shared" / "data"), name)
    if not folder.is_dir():
        pytest.skip(f"needs the evaluation data's {name}/; set SERVEKIT_TEST_DATA")
    return folder


def program(name):
    if not (path := shutil.which(name, path=PATH)):
        pytest.skip(f"needs {name}, which .ci/run installs")
    return path


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def started(command, **arguments):
    """A process that is killed, with its children, as the block ends."""
    arguments = {"env": ENVIRONMENT, "stdout": subprocess.DEVNULL} | arguments
    with subprocess.Popen([*map(str, command)], start_new_session=True, **arguments) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def encoded(image, file_format="PNG", **settings):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **settings)
    return buffer.getvalue()


def plain(colour, size=(40, 30), file_format="PNG"):
    return encoded(Image.new("RGB", size, colour), file_format)


def _own_ports():
    """A port is bound only later, so none is given again soon, nor by the other test process."""
    process = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    own = range(10000 + 3000 * (process % 7), 13000 + 3000 * (process % 7), 3)
    return itertools.islice(itertools.cycle(own), os.getpid() % len(own), None)


_PORTS = _own_ports()


def free_port():
    """The first of three free ports, below the range that outgoing connections take."""
    while True:
        first = next(_PORTS)
        try:
            with ExitStack() as stack:
                for port in range(first, first + 3):
                    stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
        except OSError:
            continue


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return value


def running(processes):
    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if runs(process)]


def processes_in(folder):
    """The others whose working directory or command line is in it."""
    facts = {each: str(each.info) for each in psutil.process_iter(["cwd", "cmdline"])}
    return running(
        [each for each, text in facts.items() if str(folder) in text and each.pid != os.getpid()]
    )


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def colour_network():
    """Scores each of COLOURS by that channel's mean."""
    import torch

    mix = torch.nn.Conv2d(3, 3, 1, bias=False)
    mix.weight.data = 10 * torch.eye(3).reshape(3, 3, 1, 1)
    return torch.nn.Sequential(mix, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()).eval()


def save_pt2(module, path, shape=(2, 3, 32, 32), any_batch=True):
    import torch

    shapes = ({0: torch.export.Dim.DYNAMIC},) if any_batch else None
    program = torch.export.export(module, (torch.zeros(shape),), dynamic_shapes=shapes)
    torch.export.save(program, path)


def key_pair(folder, name, kind="rsa:2048"):
    folder.shell(
        f"openssl req -x509 -newkey {kind} -nodes -days 1 -subj /CN={name} "
        f"-addext subjectAltName=DNS:localhost -keyout {name}.key -out {name}.pem"
    )
    return folder.root / f"{name}.pem", folder.root / f"{name}.key"


def two_gpus(folder):
    """Returns a PATH on which nvidia-smi is a script that lists two GPUs."""
    script = """#!/bin/sh
case "$1" in
*uuid*) echo "0, GPU-aa11, Tesla T4"; echo "1, GPU-bb22, Tesla T4" ;;
*) echo index; echo 0; echo 1 ;;
esac
"""
    folder.write("bin/nvidia-smi", script).chmod(0o755)
    return f"{folder.root}/bin:{PATH}"


class _EndedOnFailure(subprocess.Popen):
    def __exit__(self, kind, *rest):
        if kind:  # or the test would wait for ever for a server that nothing stops
            self.kill()
        super().__exit__(kind, *rest)


class Folder:
    """A project folder, driven as its user would."""

    def __init__(self, root):
        self.root = root
        self.project = Project(root)
        self.said = []

    @classmethod
    def create(cls, root):
        create_project(root)
        return cls(root)

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def define(self, name, network=None, **keys):
        networks = {"networks": {"model": network}} if network else {}
        self.write(f"models/{name}.yaml", yaml.dump({"handler": "classifier"} | networks | keys))

    def define_colours(self, name="colours", network=None, **keys):
        if not (self.root / "colours.pt2").exists():
            save_pt2(colour_network(), self.root / "colours.pt2")
            self.write("colours.txt", "\n".join(COLOURS))
        usual = {"weights": "colours.pt2", "labels": "colours.txt", "preprocess": UNIT_PREPROCESS}
        self.define(name, usual | (network or {}), **keys)

    def build(self, name):
        self.said = []
        model = read_model_file(self.project, self.project.model_file(name))
        return build_archive(model, self.said.append)

    def build_foreign(self):
        """echo.mar, by TorchServe's archiver alone."""
        self.write(
            "echo.py", "def handle(batch, context):\n    return ['hello'] * len(batch or [])"
        )
        self.write("one.yaml", "minWorkers: 1\nmaxWorkers: 1")
        (temp := self.root / "temp").mkdir()
        archiver = "torch-model-archiver --model-name echo -v 2 --handler echo.py -c one.yaml"
        self.shell(archiver, TMPDIR=str(temp))
        return self.root / "echo.mar"

    def archive(self, name):
        return self.project.archive_path(name)

    def load(self, name):
        return LoadedArchive(self.archive(name))

    def shell(self, command, expect=0, **environment):
        done = subprocess.run(
            ["bash", "-ec", command] if isinstance(command, str) else [*map(str, command)],
            cwd=self.root,
            env=ENVIRONMENT | environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == expect, done.stdout + done.stderr
        return done

    def run(self, *arguments, expect=0, **environment):
        return self.shell(["servekit", *arguments], expect, **environment)

    def start(self, *arguments, **environment):
        return _EndedOnFailure(
            [BIN / "servekit", *map(str, arguments)],
            cwd=self.root,
            env=ENVIRONMENT | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    @contextmanager
    def serving(self, *arguments, **environment):
        self.run("serve", "--detach", "--port", free_port(), *arguments, **environment)
        try:
            yield self.server
        finally:
            self.stop()

    @contextmanager
    def plain_torchserve(self):
        """TorchServe's own launcher, where servekit can't be imported. Gives its URL and JVM."""
        port, config = free_port(), self.project.config
        config.write_text(re.sub(r":808(\d)", lambda n: f":{port + int(n[1])}", config.read_text()))
        # Stands in front of the installed package, for any process that would import it.
        blocker = self.write("blocked/servekit/__init__.py", "raise ImportError('not installed')")
        arguments = "--start --foreground --ncs --ts-config config.properties"
        with tempfile.TemporaryDirectory() as temp:
            variables = {"TEMP": temp, "TMPDIR": temp, "PYTHONPATH": str(blocker.parents[1])}
            launcher = subprocess.Popen(
                [sys.executable, BIN / "torchserve", *arguments.split()],
                cwd=self.root,
                env=ENVIRONMENT | variables,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
            try:
                (jvm,) = wait_for(psutil.Process(launcher.pid).children)
                yield f"http://127.0.0.1:{port}", jvm
            finally:
                os.killpg(launcher.pid, signal.SIGKILL)
                launcher.wait()

    @property
    def server(self):
        return Server.running(self.project)

    def server_processes(self):
        jvm = psutil.Process(json.loads((self.project.state / "server.json").read_text())["pid"])
        return [jvm, *jvm.children(recursive=True)]

    def stop(self):
        if server := Server.find(self.project):
            server.stop(seconds=0)  # an orderly one idles for 4 s, and has tests of its own
