"""Turns a fork of the warm parent into TorchServe's own worker, or a process that several share."""

import copy
import ctypes
import importlib
import io
import logging
import os
import signal
import socket
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from servekit.forkserver.shared_process import copy_runtime, serve_threads
from servekit.runtime.types import Json

_PR_SET_PDEATHSIG = 1


class _DeferredTorch(ModuleType):
    """TorchServe imports torch, at 300 MiB a worker, only to see whether a reply is a tensor."""

    def __getattr__(self, name: str) -> Any:
        torch = sys.modules.get("torch", self)
        if torch is not self:
            return getattr(torch, name)
        if name == "Tensor":
            return _DeferredTorch  # until a handler imports torch, nothing is a tensor
        raise AttributeError(name)


class _Source(NamedTuple):
    file: str  # within an archive
    code: bytes
    knows_its_place: bool  # a package does, and a module that reads __file__

    @classmethod
    def of(cls, module: ModuleType) -> "_Source":
        code, is_package = Path(str(module.__file__)).read_bytes(), hasattr(module, "__path__")
        file = module.__name__.replace(".", "/") + ("/__init__.py" if is_package else ".py")
        return cls(file, code, is_package or b"__file__" in code)

    def is_in(self, folder: str) -> bool:
        try:
            with io.FileIO(f"{folder}/{self.file}") as file:
                return file.readall() == self.code
        except OSError:
            return False


class WarmParent:
    def __init__(self, metrics_config: str) -> None:
        sys.modules["torch"] = _DeferredTorch("torch")
        self._stock = importlib.import_module("ts.model_service_worker")
        del sys.modules["torch"]
        self._metrics_config = metrics_config
        # Parsing this file takes longer than the rest of a worker's start.
        metrics = self._stock.MetricsCacheYamlImpl(config_file_path=metrics_config)
        vars(self._stock)["MetricsCacheYamlImpl"] = lambda config_file_path: _with_empty_cache(
            metrics
        )
        self._prctl = ctypes.CDLL(None).prctl

        from servekit.runtime.torchserve.preload import preload

        preload()
        self._packages = {name.partition(".")[0] for name in sys.modules} - {"servekit"}
        self._runtime = {
            name: _Source.of(module)
            for name, module in sys.modules.items()
            if name == "servekit" or name.startswith("servekit.runtime")
        }
        own = (name for name in sys.modules if name.partition(".")[0] == "servekit")
        self._others = [name for name in own if name not in self._runtime]

    def become_worker(self, request: Json, parent_pid: int, control: socket.socket | None) -> None:
        """Runs in the fork, until it ends. Only a shared process has `control`."""
        self._prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent_pid:
            return
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if not control:
            with socket.socket(socket.AF_UNIX) as output:
                output.connect(request["output"])
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
        logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.INFO, force=True)
        try:
            self._run(request, control)
        except SystemExit as wish:
            sys.stdout.flush()
            os._exit(wish.code if isinstance(wish.code, int) else 1)
        except BaseException:
            logging.exception("Backend worker process died.")

    def _run(self, request: Json, control: socket.socket | None) -> None:
        folder = Path(request["folder"])
        os.environ.update(request["environment"])
        if control:
            folder = copy_runtime(folder, Path(request["output"]).with_name(request["group"]))
            paths = os.environ["PYTHONPATH"]
            os.environ["PYTHONPATH"] = paths.replace(request["folder"], str(folder))
        os.chdir(folder)
        if request["python"] != sys.executable or self._is_shadowed(folder):
            self._exec_stock_worker(request)
        sys.path[:0] = filter(None, os.environ["PYTHONPATH"].split(os.pathsep))
        self._adopt_runtime(folder)
        if random := sys.modules.get("numpy.random"):
            random.seed()  # or every worker would draw the same numbers
        if control:
            serve_threads(control, self._run_stock_worker)
        self._run_stock_worker(request)

    def _run_stock_worker(self, request: Json) -> None:
        address, is_unix = request["address"], request["socket_type"] == "unix"
        place = ("unix", address, None, None) if is_unix else ("tcp", None, None, address)
        worker = self._stock.TorchModelServiceWorker(*place, self._metrics_config)
        with worker.sock:
            worker.run_server()

    def _is_shadowed(self, folder: Path) -> bool:
        """Whether the archive brings a package that the parent has already imported."""
        # TorchServe installs an archive's requirements beside a folder that is a link.
        places = [folder, folder.parent] if folder.is_symlink() else [folder]
        entries = (entry for place in places for entry in place.iterdir())
        return any(_module_name(entry) in self._packages for entry in entries)

    def _exec_stock_worker(self, request: Json) -> None:
        python, kind = request["python"], request["socket_type"]
        place = ["--sock-type", kind, "--sock-name" if kind == "unix" else "--port"]
        arguments = [*place, request["address"], "--metrics-config", self._metrics_config]
        os.execvp(python, [python, str(self._stock.__file__), *arguments])

    def _adopt_runtime(self, folder: Path) -> None:
        """An archive runs its own copy of the runtime. The parent's serves only where identical.
        This touches few of the parent's objects, since each costs the worker a page."""
        root = str(folder)
        is_same = all(each.is_in(root) for each in self._runtime.values())
        for name in self._others if is_same else [*self._others, *self._runtime]:
            del sys.modules[name]
        for name, source in self._runtime.items() if is_same else ():
            if source.knows_its_place:
                module = sys.modules[name]
                module.__file__ = f"{root}/{source.file}"
                if hasattr(module, "__path__"):
                    module.__path__ = [module.__file__.rpartition("/")[0]]


def _with_empty_cache(metrics: Any) -> Any:
    """TorchServe's metrics name one model, so each worker in a shared process needs its own."""
    metrics = copy.copy(metrics)
    metrics.cache = {}
    return metrics


def _module_name(entry: Path) -> str | None:
    if entry.suffix in (".py", ".so"):
        return entry.name.partition(".")[0]
    return entry.name if (entry / "__init__.py").exists() else None
