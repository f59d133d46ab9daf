"""An unpacked archive to a ready pipeline, in a TorchServe worker or in any other process."""

import importlib.util
import inspect
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path

from servekit.runtime.cores import available_cores
from servekit.runtime.handler import Handler
from servekit.runtime.network import Network, load_network
from servekit.runtime.pipeline import Pipeline
from servekit.runtime.record import HANDLER_DIR, NETWORKS_DIR, RECORD_FILE, Record, parse_record


def read_record(folder: Path) -> Record:
    return parse_record((folder / RECORD_FILE).read_bytes())


def threads_for(record: Record, workers: int) -> int:
    if record.threads != "auto":
        return record.threads
    return max(1, available_cores() // workers)


def load_pipeline(folder: Path, record: Record, threads: int, gpu: int | None) -> Pipeline:
    networks = {
        name: load_network(folder / NETWORKS_DIR / name, network, record.device, threads, gpu)
        for name, network in record.networks.items()
    }
    return assemble(folder, record, networks)


def assemble(folder: Path, record: Record, networks: Mapping[str, Network]) -> Pipeline:
    handler = import_handler(folder)(folder, record, networks)
    handler.setup()
    return Pipeline(handler, record)


def import_handler(folder: Path) -> type[Handler]:
    """Import under a private name, so that two archives' handlers never meet."""
    name = f"servekit_handler_{uuid.uuid4().hex[:8]}"
    spec = importlib.util.spec_from_file_location(name, folder / HANDLER_DIR / "__init__.py")
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    own = {
        value
        for value in vars(module).values()
        if inspect.isclass(value) and issubclass(value, Handler)
        if value.__module__.startswith(name)
    }
    leaves = [each for each in own if not own.intersection(each.__subclasses__())]
    if len(leaves) != 1:
        found = ", ".join(sorted(each.__name__ for each in leaves)) or "none"
        raise TypeError(f"A handler must define one subclass of a handler class; found {found}.")
    return leaves[0]
