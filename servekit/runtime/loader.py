"""Loads an unpacked archive as a pipeline, in a TorchServe worker or in any other process."""

import importlib.util
import inspect
import sys
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from servekit.runtime.cores import available_cores
from servekit.runtime.engines import Placement
from servekit.runtime.engines.gpu import why_not_on_gpu
from servekit.runtime.engines.network import Network, load_network
from servekit.runtime.handlers.base import Handler
from servekit.runtime.pipeline import Pipeline
from servekit.runtime.record import HANDLER_DIR, NETWORKS_DIR, RECORD_FILE, Record, parse_record
from servekit.runtime.shared.client import EngineClient, SharedEngine
from servekit.runtime.sizing import shares_engine, thread_count

# Ends a shared network's description. An archive of release 0.1 shows its sharing in no other way.
SHARED = ", shared"


def read_record(folder: Path) -> Record:
    return parse_record((folder / RECORD_FILE).read_bytes())


def threads_for(record: Record, workers: int) -> int:
    return thread_count(record, workers, available_cores())


def load_networks(folder: Path, record: Record, placement: Placement) -> dict[str, Network]:
    """Load the archive's networks into this process."""
    return {
        name: load_network(folder / NETWORKS_DIR / name, each, record.device, record.gpu, placement)
        for name, each in record.networks.items()
    }


def networks_for_worker(
    folder: Path, record: Record, workers: int, gpu: int | None, timeout: float
) -> dict[str, Network]:
    """Load a worker's own networks, or connect to the engine shared by its device's workers."""
    threads = threads_for(record, workers)
    gpu = None if record.device == "cpu" else gpu
    is_on_gpu = any(why_not_on_gpu(each, gpu) is None for each in record.networks.values())
    if not (shares_engine(record, is_on_gpu) and record.networks):
        return load_networks(folder, record, Placement(threads=threads, gpu=gpu))

    streams = max(1, min(workers, available_cores() // threads))
    client = EngineClient(folder, Placement(threads=threads, streams=streams, gpu=gpu), timeout)
    return {
        name: Network(
            name,
            partial(SharedEngine, client, name),
            record.networks[name],
            hosted.description + SHARED,
            cpu_variant=hosted.cpu_variant,
            is_shared=True,
            takes_jpegs=hosted.takes_jpegs,
        )
        for name, hosted in client.networks.items()
    }


def oldest_format(handler: type[Handler], record: Record) -> int:
    """Return the format to write in an archive, so that a runtime too old for it refuses it."""
    return max([handler._oldest_format(), *(n.oldest_format for n in record.networks.values())])


def assemble(folder: Path, record: Record, networks: Mapping[str, Network]) -> Pipeline:
    handler = import_handler(folder)(folder, record, networks)
    handler.setup()
    return Pipeline(handler, record)


def import_handler(folder: Path) -> type[Handler]:
    """Import the handler under a unique module name, so that two archives' handlers never clash."""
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
